"""Where in a pipeline a setting stands, so that a mistake is named with its line."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from mrtree.errors import UsageError
from mrtree.text import printable

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Place:
    file: str = ""  # none in the Python form
    lines: Mapping[Path, int] = field(default_factory=dict)
    path: Path = ()
    owner: str = ""  # such as "operation 'classify'", which stands for the start of the path
    owned: int = 0

    def __truediv__(self, part: str | int) -> Place:
        return replace(self, path=(*self.path, part))

    def named(self, owner: str) -> Place:
        return replace(self, owner=owner, owned=len(self.path))

    def __str__(self) -> str:
        starts = (self.path[:end] for end in range(len(self.path), 0, -1))
        line = next((f":{self.lines[start]}" for start in starts if start in self.lines), "")
        keys = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path[self.owned :]
        )
        setting = ", ".join(filter(None, [self.owner, keys.removeprefix(".")]))
        return ": ".join(filter(None, [self.file + line, setting]))

    def says(self, message: str) -> str:
        return printable(": ".join(filter(None, [str(self), message])))

    def mistake(self, message: str) -> UsageError:
        return UsageError(self.says(message))


def choices(wrong: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = list(known)
    if close := difflib.get_close_matches(str(wrong), names, 1):
        return f"did you mean {close[0]!r}?"
    return f"there are {', '.join(names[:40])}" if names else "there are none"
