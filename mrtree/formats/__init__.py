"""What the bytes of an input mean: lines, tables and JSON."""
