"""Files, frames and arrays, read as batches of keys and values."""
