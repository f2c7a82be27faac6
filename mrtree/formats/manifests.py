"""The rows of a manifest that is a table or JSON."""

from __future__ import annotations

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from mrtree.errors import CallError
from mrtree.formats.header import find_named_header
from mrtree.formats.json import documents

_SAMPLE_LINES = 100


def rows(lines: Iterator[str], suffix: str) -> Iterator[tuple[int, Any]]:
    """Yield each entry of a JSON manifest with its number, or each row of a table with its line.

    A table's first row is its header, the one that has a cell named `path`. Lines keep their ends.
    """
    if suffix == ".json":
        yield from enumerate((value for value, _ in documents(lines)), 1)
        return
    head = list(islice(lines, _SAMPLE_LINES))
    sample = "".join(line.rstrip("\r\n") + "\n" for line in head)
    header = find_named_header(sample, "path", "," if suffix == ".csv" else "\t")
    if header is None:
        raise CallError(
            f"it has no path column; its first line is {sample.strip().partition(chr(10))[0][:200]}"
        )
    body = chain(head[header.above :], lines)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    try:
        for cells in reader:
            yield header.above + reader.line_num, cells
    except csv.Error as error:
        raise CallError(f"line {header.above + reader.line_num}: {error}") from None
