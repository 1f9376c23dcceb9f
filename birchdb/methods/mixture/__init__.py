"""Gaussian mixtures, fitted to weighted entries."""
