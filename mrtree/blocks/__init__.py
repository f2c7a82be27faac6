"""Partials as sorted runs of blocks: key order, encoding, folding and merging, in Python and compiled."""
