"""The entry point of the previous core, until it is replaced."""

from __future__ import annotations

from mrtree import formats
from mrtree.formats import Split as Split
from mrtree.sources.inputs import Input, stat
from mrtree.sources.stamps import PACKED


def default_split_size(each: str) -> int:
    return formats.mode(each).split_size


def split(
    name: str, location: str, size: int, each: str, reading: formats.Reading, split_size: int
) -> list[Split] | None:
    input = Input(name, location, PACKED.unpack(stat([location]).packed))
    return None if input.compression else formats.split(input, each, reading, split_size, None)
