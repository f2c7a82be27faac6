"""Decides whether a map with failed items is complete."""

from mrtree.text import Tolerance


def tolerates(tolerance: Tolerance, failed: int, items: int) -> bool:
    """Whether a map with so many failed items is complete. One with no result at all is not."""
    return failed <= tolerance.allowed(items) and not 1 < failed == items
