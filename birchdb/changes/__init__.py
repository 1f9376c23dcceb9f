"""Which of a source's rows are new, changed or gone, and counting each of them once."""
