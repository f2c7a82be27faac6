"""A run from its start to its output: what the command line and the library share.

This package is not named `run`, since importing it would then replace the function `mrtree.run`.
"""
