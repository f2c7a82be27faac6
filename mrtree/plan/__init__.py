"""What to do and in which order. Nothing in this package does I/O or reads a clock."""
