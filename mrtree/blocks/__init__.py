"""Partials as sorted runs in blocks: key order, encoding, folding and merging."""
