"""The protocols that each source of inputs implements: local files, object stores and archives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from mrtree.sources.compression import BLOCK
from mrtree.sources.stamps import PACKED, Stamp, Stamps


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

    def open(self, name: str, stamp: Stamp, stop: int | None = None) -> Reader:
        """Open the stamped version of a name. Nothing past `stop` is worth reading ahead."""


class BytesReader:
    """The `Reader` of an input whose bytes are all in memory."""

    def __init__(self, data: bytes, stamp: Stamp) -> None:
        self._data, self.stamp = data, stamp

    def read_at(self, start: int, length: int) -> bytes:
        return self._data[start : start + length]

    def close(self) -> None:
        pass


def blocks_of(reader: Reader) -> Iterator[bytes]:
    """Yield all the bytes of an open input, in blocks."""
    size = reader.stamp[0]
    for start in range(0, size, BLOCK):
        yield reader.read_at(start, min(BLOCK, size - start))


def pack(found: Iterable[Stamp | str]) -> Stamps:
    """Pack stamps. A string in place of one is the reason why that input has none."""
    packed, errors = bytearray(), {}
    for at, stamp in enumerate(found):
        if isinstance(stamp, str):
            errors[at] = stamp
        packed += bytes(PACKED.size) if isinstance(stamp, str) else PACKED.pack(*stamp)
    return Stamps(bytes(packed), errors)


def unpack(stamps: Stamps) -> list[Stamp | str]:
    """Undo `pack`."""
    return [stamps.errors.get(at, stamp) for at, stamp in enumerate(PACKED.iter_unpack(stamps.packed))]


def cause(error: Exception) -> str:
    """Return why an input could not be read, without its name."""
    return getattr(error, "strerror", None) or str(error)
