"""The columns that Spark, pandas and DuckDB store as `key=value` folders above a Parquet file."""

from __future__ import annotations

import re
from typing import Any

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def partition_folders(name: str) -> dict[str, str]:
    """Return the keys and values of the unbroken run of `key=value` folders that holds a file."""
    found: list[tuple[str, str]] = []
    for folder in reversed(name.split("/")[:-1]):
        key, equals, value = folder.partition("=")
        if not (key and equals):
            break
        from urllib.parse import unquote

        found.append((unquote(key), unquote(value)))
    return dict(reversed(found))


def partition_value(text: str, declared: str | None) -> Any:
    """Return a folder's value. `declared` is the column's pandas type, if the file records one."""
    if text == _NULL:
        return None
    if declared == "bool" and text in ("true", "false"):
        return text == "true"
    return int(text) if declared not in ("unicode", "string", "object") and _INTEGER.fullmatch(text) else text
