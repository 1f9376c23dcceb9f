"""The methods that build a hierarchy."""
