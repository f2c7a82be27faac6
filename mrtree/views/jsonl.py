"""Moved to `log`."""

from mrtree.views.log import dumps, emit

__all__ = ["dumps", "emit"]
