"""What a worker does: Map calls user code on items, and Merge merges sorted runs."""
