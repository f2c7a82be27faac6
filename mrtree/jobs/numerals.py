"""Numbers as spreadsheets write them. Each cell is judged alone, so no result depends on how a file is split.

Only a lone comma or point can be read two ways. There the table's delimiter tells the convention, and
whatever speaks against it is refused, so that a file in the other convention cannot pass by halves.
"""

import math
import re
from typing import Any

from mrtree.errors import CallError
from mrtree.worker.context import source

# The same in every convention that has no `--set decimal=,`.
_PLAIN = re.compile(r"-?\d{1,15}(\.\d\d?)?").fullmatch
# What pandas reads as missing, in any letter case.
_MISSING = frozenset(
    (
        "",
        "#n/a",
        "#n/a n/a",
        "#na",
        "-1.#ind",
        "-1.#qnan",
        "1.#ind",
        "1.#qnan",
        "<na>",
        "n/a",
        "na",
        "nan",
        "-nan",
        "none",
        "null",
    )
)
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}").fullmatch


def _form(decimal: str, thousands: str) -> re.Pattern[str]:
    mark = rf"(?P<mark>[{thousands} '\u2019\xa0\u202f])"
    # Groups of two are India's: 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}{mark}(?:(?:\d{{3}}(?P=mark))*|(?:\d\d(?P=mark))+)\d{{3}}"
    return re.compile(rf"[-+]?(?=[.,]?\d)(?:{grouped}|\d*)(?P<rest>(?:[{decimal}]\d*)?(?:[eE][-+]?\d+)?)")


_FORMS = {".": _form(".", ","), ",": _form(",", ".")}


def to_number(cell: Any, decimal: str | None, column: str) -> int | float | None:
    """Return the number in a cell, or None if it is missing. Raise if it holds anything else."""
    if type(cell) is str:
        if decimal != "," and (plain := _PLAIN(cell)):
            return float(cell) if plain[1] else int(cell)
        if (text := cell.strip().replace("\u2212", "-")).lower() in _MISSING:
            return None
        number = _read(text, decimal or _decimal_mark(text, column))
    elif cell is None or cell != cell:
        return None
    elif type(cell).__name__ == "Decimal":
        number = _read(f"{cell:f}", ".")
    else:
        number = cell
    if type(number) is int or (type(number) is float and math.isfinite(number)):
        return number
    marked = f" with the decimal mark {decimal!r}" if decimal else ""
    raise CallError(f"{column} is {cell!r:.60}, which is not a number{marked}; --tolerate skips such rows")


def _read(text: str, decimal: str) -> int | float | None:
    if len(text) > 400 or not (match := _FORMS[decimal].fullmatch(text)):
        return None
    digits = text.replace(match["mark"], "") if match["mark"] else text
    return float(digits.replace(",", ".")) if match["rest"] else int(digits)


def _decimal_mark(text: str, column: str) -> str:
    points, commas = text.count("."), text.count(",")
    if points and commas:
        return "." if text.rfind(".") > text.rfind(",") else ","
    if points + commas != 1:
        return "," if points else "."
    delimiter, either = source().delimiter, _EITHER(text)
    if points:
        if not (either and delimiter == ";"):
            return "."
    elif delimiter in (",", None):
        if either or _read(text, ",") is None:
            return "."
        raise CallError(f"{column} is {text!r}; if that is a decimal comma, pass --set decimal=,")
    elif delimiter == ";" or not either:
        return ","
    mark, other = (".", ",") if points else (",", ".")
    raise CallError(
        f"{column} is {text!r}, which is ambiguous: pass --set decimal={mark} if it is about "
        f"{round(float(text.replace(',', '.')))}, or --set decimal={other} if it is {text.replace(mark, '')}"
    )
