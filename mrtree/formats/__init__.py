"""What the bytes of an input mean: lines, chunks, CSV, JSON, Parquet and spreadsheets.

`split` cuts an input into parts that workers can read alone, and `read` turns one part into batches of
arguments. Other packages ask `mode` about a value of `each`, and never test the value itself. Every
process imports this module, so the readers are imported only when they are used.

modes      the values of `each`                 registry   which format an input has
batches    splits and batches                   protocol   what a format must provide
text       decoding, and the head of a text     framing    where records end
ranges     cutting text, and reading a range    scratch    ranges that are kept for the run
header     the layout of a table                rows       a table's rows as dicts (compiled: _rows)
lines, csv, json, parquet, excel   the formats  arrow      any records as Arrow batches
"""

from __future__ import annotations

from bisect import bisect_right
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mrtree.errors import MrtreeError
from mrtree.formats.batches import Batch, Cells, Opened, Split
from mrtree.formats.modes import ARROW_ROWS, REVISION, Mode, check, mode
from mrtree.formats.scratch import Scratch
from mrtree.plan.stage import Reading

if TYPE_CHECKING:
    from mrtree.sources.inputs import Input

__all__ = [
    "ARROW_ROWS",
    "REVISION",
    "Batch",
    "Cells",
    "Mode",
    "Opened",
    "Reading",
    "Scratch",
    "Split",
    "check",
    "line_of",
    "manifest_rows",
    "mode",
    "read",
    "settings",
    "split",
]


def split(
    input: Input, each: str, reading: Reading, split_size: int, scratch: Scratch | str | None
) -> list[Split] | None:
    """Cut an input into at least one split. Return None if it can only be read from its start.

    A compressed input is read to its end, so a damaged one raises `CallError` here.
    """
    from mrtree.formats import protocol, registry

    return registry.split(protocol.Request(input, mode(each), reading, split_size, scratch))


def read(
    input: Input,
    split: Split | None,
    each: str,
    reading: Reading,
    first: int,
    stop: int | None,
    split_size: int,
    scratch: Scratch | str | None,
) -> Opened:
    """Open a split, or a whole input, for the calls with `first <= offset < stop`.

    An unreadable record costs only itself. What spoils the whole item, such as a rewritten file, raises
    `CallError`. Unless the result is `fallible`, that happens before the first batch.
    """
    from mrtree.formats import protocol, registry

    request = protocol.Request(input, mode(each), reading, split_size, scratch)
    return registry.read(request, split, first, float("inf") if stop is None else stop)


def import_reader(name: str, each: str) -> None:
    """Import pyarrow now, which is slow, if an input of this name will need it."""
    if mode(each).records and name.rstrip("/").endswith(".parquet"):
        with suppress(MrtreeError):  # reading the input will say which extra to install
            import_module("mrtree.formats.parquet")


def line_of(split: Split | None, each: str, offset: int) -> int | None:
    """Return the line on which a call's record begins, or the number of its row or array element."""
    if not mode(each).has_lines:
        return None
    return split.line + offset - bisect_right(split.joined, offset) if split else offset + 1


def settings(name: str, each: str, reading: Reading) -> tuple[Any, ...]:
    """Return all that decides the records of an input that has no splits, apart from its bytes."""
    from mrtree.formats.registry import name_settings

    return each, *name_settings(name), *reading.chosen().items(), *REVISION.values()


def manifest_rows(*arguments: Any) -> Any:
    """Call `manifests.rows`, which is imported only for a manifest that is a table or JSON."""
    from mrtree.formats import manifests

    return manifests.rows(*arguments)
