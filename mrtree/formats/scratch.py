"""What a worker keeps from one read to the next."""

from __future__ import annotations


class Scratch:
    """One worker's handle on the scratch folder of a run."""

    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder

    def close(self) -> None:
        """Release what this worker holds. The folder's owner removes it."""
