"""The local modules that a job imports only as it runs, by a name that it computes.

Reading the job's code cannot find these, so workers report them, and the store keeps the list. If one has
changed by the next run, that counts as an edit to the job's code.
"""

from __future__ import annotations

import json
from collections.abc import Iterable

from mrtree.deps.dependencies import Value
from mrtree.deps.hashing import cache_key
from mrtree.deps.modules import Import
from mrtree.errors import MrtreeError
from mrtree.plan.stage import Dependency


def list_key(generation: str, code: Iterable[Dependency]) -> bytes:
    """Return the key of the list for one version of the code."""
    return cache_key(generation, sorted((it.label, it.digest()) for it in code))


class RunTimeImports:
    """The stored list, brought up to date with the files as they are now."""

    def __init__(self, stored: bytes | None) -> None:
        rows, edits = json.loads(stored or b"[[], {}]")
        self._edits: dict[str, str] = edits
        known = [Import(name, tuple(paths), digest) for name, paths, digest in rows]
        changed = [it for it in known if it.current_digest() != it.digest]
        for it in changed:
            self._edits[it.name] = cache_key(self._edits, it.digest).hex()
        self.has_changed = bool(changed)
        self._known = {} if changed else {it.name: it for it in known}

    @property
    def dependencies(self) -> tuple[Dependency, ...]:
        """One for each module that was ever edited. Its value is new with each edit."""
        return tuple(Value(f"the module {name}", edit) for name, edit in sorted(self._edits.items()))

    def add(self, found: Import) -> bool:
        """Add a worker's report, and return whether it is new. Raise if another worker saw other code."""
        known = self._known.setdefault(found.name, found)
        if known.digest != found.digest and known.paths == found.paths:
            raise MrtreeError(f"the module {found.name} changed during the run")
        if known.digest != found.digest and not known.digest:  # it was found in another folder after all
            known = self._known[found.name] = found
        return known is found

    def dump(self) -> bytes:
        return json.dumps([list(self._known.values()), self._edits]).encode()
