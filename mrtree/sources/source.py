"""The protocols that each source of inputs implements: local files, object stores and archives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from mrtree.sources.stamps import Stamp, Stamps


class Page(NamedTuple):
    """Some consecutive inputs of a job, all from one INPUT argument or manifest."""

    names: list[str]
    root: str  # that argument or manifest
    stamps: bytes | None  # packed, if listing them gave their stamps too
    errors: dict[int, str]  # by index, the inputs that are already known to fail; only with `stamps`


class Reader(Protocol):
    """One open version of one input."""

    @property
    def stamp(self) -> Stamp:
        """The version that is being read. Its size is where the input ends."""

    def read_at(self, start: int, length: int) -> bytes:
        """Return exactly these bytes, which lie within the size. Raise `CallError` if the input changed."""

    def close(self) -> None: ...


class Source(Protocol):
    """A kind of place that holds inputs.

    A fault of one input raises `CallError` or `OSError`. A fault of the whole source, such as missing
    credentials, raises `MrtreeError`, which stops the job and blames no input.
    """

    def stat(self, names: Sequence[str]) -> Stamps:
        """Stamp the current version of each name."""

    def open(self, name: str, stamp: Stamp) -> Reader:
        """Open the stamped version of a name."""
