"""Users' text and mrtree's numbers, as they are shown in messages."""

import os
import re

# Control characters, line and paragraph separators, bidirectional overrides, and the lone surrogates
# that stand for bytes of a file name that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    if 0xDC80 <= code <= 0xDCFF:
        return f"\\x{code - 0xDC00:02x}"
    return match[0].encode("unicode_escape").decode()


def printable(text: str) -> str:
    """`text` as one line that a terminal shows and does not obey."""
    return _UNSAFE.sub(_escape, text)


def printable_lines(text: str) -> str:
    """Like `printable`, but line breaks stay."""
    return "\n".join(printable(line.expandtabs()) for line in text.replace("\r\n", "\n").split("\n"))


def shorten(text: str, limit: int) -> str:
    """`text` without its middle, if it is longer than `limit`."""
    if len(text) <= limit:
        return text
    tail = (limit - 1) // 2
    return f"{text[: limit - 1 - tail]}…{text[len(text) - tail :]}"


def span(first: str, last: str) -> str:
    """`docs/a.txt … z.txt`: two names, the second without the folders that it shares with the first."""
    rest = last.removeprefix(shared_folder(first, last))
    return printable(first if first == last else f"{first} … {rest}")


def shared_folder(first: str, last: str) -> str:
    """With its last slash, as both spell it."""
    return first[: os.path.commonprefix([first, last]).rfind("/") + 1]  # noqa: RUF071


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(number: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if number < 1024:
            return f"{number:.1f} {unit}" if number < 10 and unit != "B" else f"{number:.0f} {unit}"
        number /= 1024
    return f"{number:.1f} TB"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"
    return f"{minutes // 60}h{minutes % 60:02d}m"


def brief_repr(value: object) -> str:
    return shorten(repr(value), 200)
