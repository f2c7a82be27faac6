"""The results of a named map, each stored under the hash of its function and its item.

They are kept until `fresh=True` or `mrtree rm`, since several functions may take turns under one name.
"""

from __future__ import annotations

import os
import pickle
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

from mrtree import deps
from mrtree.blocks import portable
from mrtree.deps import modules
from mrtree.options import Options
from mrtree.plan.stage import ModuleSources
from mrtree.store import addresses, records
from mrtree.store.database import Database
from mrtree.store.opening import open_to_write

_MOST_PENDING = 8 << 20


class OpenStore(NamedTuple):
    database: Database
    generation: str


class Stores:
    """The stores that a pool's maps have open. Maps that run at once under one name share one."""

    def __init__(self) -> None:
        self._open: dict[str, tuple[OpenStore, ExitStack]] = {}
        self._users: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def opened(self, folder: str, fresh: bool) -> Iterator[OpenStore]:
        with self._lock:
            if folder not in self._open:
                with ExitStack() as stack:
                    database = stack.enter_context(open_to_write(folder, fresh=fresh))
                    before = records.read_job(database)
                    if fresh:
                        database.delete(database.keys(addresses.ENTRY))
                    generation = os.urandom(8).hex() if fresh else before.generation if before else ""
                    self._open[folder] = OpenStore(database, generation), stack.pop_all()
            self._users[folder] += 1
            store, _ = self._open[folder]
        try:
            yield (
                store._replace(generation=os.urandom(8).hex()) if fresh and self._users[folder] > 1 else store
            )
        finally:
            with self._lock:
                self._users[folder] -= 1
                if not self._users[folder]:
                    self._open.pop(folder)[1].close()


def version_of(
    code: object, initializer: bytes, names: Iterable[str], options: Options
) -> tuple[bytes, list[str]]:
    """Return the hash of all that a map's results depend on but the items, and its local modules' paths."""
    sources = _local_sources(names)
    files = [deps.FileDependency(path, path).digest() for path in options.depends]
    version = deps.cache_key(portable.versions([code]), initializer, _texts(sources), files)
    return version, [path for path, _ in sources.values()]


def _local_sources(names: Iterable[str]) -> ModuleSources:
    sources: ModuleSources = {}
    modules.gather(sources, names)
    return sources


def _texts(sources: ModuleSources) -> list[tuple[str, bytes]]:
    return sorted((name, text) for name, (_, text) in sources.items())


class SavedCalls:
    """Looks up and stores the results of one version of a function."""

    def __init__(self, store: OpenStore, version: bytes) -> None:
        self._database, self._generation = store
        # An item may bring code of its own, such as its class's methods.
        self._version = cache(lambda names: deps.cache_key(version, _texts(_local_sources(names))))

    def keys(self, items: Sequence[Any]) -> list[bytes]:
        return [
            addresses.entry(self._generation, deps.cache_key(self._version(names), digest))
            for digest, names in portable.versions_and_modules(items)
        ]

    def look_up(self, keys: Sequence[bytes]) -> dict[int, Any]:
        """Return the stored results, by their places in `keys`. One that no longer unpickles is left out."""
        found = {}
        for at, data in enumerate(self._database.get_all(keys)):
            with suppress(Exception):
                if data is not None:
                    found[at] = pickle.loads(data)
        return found

    def save(self, keys: Sequence[bytes], pickles: Sequence[bytes]) -> None:
        for key, data in zip(keys, pickles, strict=True):
            self._database.put(key, data)
        if self._database.pending_bytes > _MOST_PENDING:
            self._database.commit()
