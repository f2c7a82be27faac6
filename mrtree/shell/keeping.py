"""`--map-output`: a file for each input, which appears whole or not at all."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from mrtree.errors import UsageError
from mrtree.plan.stage import LookUp
from mrtree.plan.tasks import fingerprint
from mrtree.shell import placeholders
from mrtree.text import printable
from mrtree.worker import context


class KeptFiles:
    def __init__(self, pattern: str, of_files: bool) -> None:
        self.pattern, self._of_files = pattern, of_files
        used = set(placeholders.pattern().findall(pattern))
        if unknown := sorted(used - {*placeholders.NAME_PARTS, "{#}"}):
            raise UsageError(f"{unknown[0]} means nothing in --map-output")
        if not used:
            raise UsageError("--map-output must differ for each input, as in out/{/.}.txt")

    def path(self, name: str, item: int) -> str:
        return placeholders.pattern().sub(
            lambda match: str(item + 1) if match[0] == "{#}" else placeholders.NAME_PARTS[match[0]](name),
            self.pattern,
        )

    def note(self, path: str) -> None:
        context.remember(os.fsencode(path), _stamp(path) or b"")

    def is_stale(self, name: str, item: int, recall: LookUp) -> bool:
        """Whether the file is missing, or is not the one that this job made."""
        path = self.path(name, item)
        return not (stamp := _stamp(path)) or stamp != recall(os.fsencode(path))

    def own_outputs(self, names: Sequence[str]) -> set[int]:
        """Which of a manifest's entries are only what an earlier run made. Raises if a file would be lost."""
        outputs = [os.path.abspath(self.path(name, item)) for item, name in enumerate(names)]
        places = list(map(os.path.abspath, names)) if self._of_files else [None] * len(names)
        made = {output for output, place in zip(outputs, places, strict=True) if output != place}
        dropped = {item for item, place in enumerate(places) if place in made}
        owners: dict[str, str] = {}
        for item, name in enumerate(name for item, name in enumerate(names) if item not in dropped):
            output = self.path(name, item)
            if self._of_files and os.path.abspath(output) == os.path.abspath(name):
                raise UsageError(f"--map-output would replace the input {printable(name)}")
            if (owner := owners.setdefault(os.path.abspath(output), name)) != name:
                raise UsageError(
                    printable(
                        f"--map-output gives {output} for both {owner} and {name}; use {{}} or {{#}} in it"
                    )
                )
        return dropped

    @contextmanager
    def making(self, path: str) -> Iterator[str]:
        """A hidden name beside `path`, with its suffix. The next try finds what a killed one left there."""
        folder, name = os.path.split(path)
        os.makedirs(folder or ".", exist_ok=True)
        unfinished = os.path.join(folder, f".mrtree-{fingerprint(name).hex()[:12]}-{name[-40:]}")
        try:
            _remove(unfinished)
            yield unfinished
            os.replace(unfinished, path)
        finally:
            _remove(unfinished)


def _stamp(path: str) -> bytes | None:
    with suppress(OSError):
        found = os.stat(path)
        return b"%d %d" % (found.st_size, found.st_mtime_ns)
    return None


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
