"""Moved to `lines`."""

from mrtree.views.lines import page_width, print_lines

__all__ = ["page_width", "print_lines"]
