"""Turn a pile of files into one answer on all cores, and never lose or repeat finished work."""

__version__ = "0.1.0"
