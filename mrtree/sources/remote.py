"""The source of remote objects. An object's size and ETag are its stamp, and it is read by ranges."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from mrtree.errors import CallError, MrtreeError
from mrtree.sources import stores, urls
from mrtree.sources.folders import is_glob
from mrtree.sources.source import pack
from mrtree.sources.stamps import Stamp, Stamps
from mrtree.text import printable

_LEAST_AHEAD, _MOST_AHEAD = 64 << 10, 8 << 20


class RemoteObjects:
    """The `Source` of URLs. It keeps one client for each bucket or server, and may be used from threads."""

    def __init__(self) -> None:
        self.threads = ThreadPoolExecutor(stores.IN_FLIGHT, "mrtree-request")
        self.unclaimed: dict[tuple[str, Stamp], Future[bytes]] = {}  # see `inputs.prefetched`
        self._stores: dict[str, stores.Store] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self._stores.clear()

    def store(self, url: str) -> stores.Store:
        """Return the client for a URL's bucket or server."""
        server = "/".join(url.split("/", 3)[:3])
        with self._lock:
            if server not in self._stores:
                self._stores[server] = stores.connect(url)
            return self._stores[server]

    def stat(self, names: Sequence[str]) -> Stamps:
        def one(url: str) -> Stamp | str:
            try:
                return self.store(url).stat(url)
            except CallError as error:
                return str(error)

        # The first goes alone, so that wrong credentials cost one request.
        return pack([*map(one, names[:1]), *self.threads.map(one, names[1:])])

    def open(self, name: str, stamp: Stamp, stop: int | None = None) -> ObjectReader:
        return ObjectReader(self.store(name), name, stamp, stamp[0] if stop is None else min(stop, stamp[0]))

    def find(self, argument: str) -> Iterator[tuple[int, dict[str, Stamp]]]:
        """Yield the objects that an INPUT names, a page at a time: one object, a folder's, or a glob's.

        With each page comes the length of the part of its URLs that the argument spelled out. Only the
        rest is subject to the rules for hidden names.
        """
        store = self.store(argument)
        globbed = is_glob(argument) and not urls.is_http(argument)
        denied = None
        if not (globbed and "*" in argument) and (not argument.endswith("/") or urls.is_http(argument)):
            try:
                yield len(argument), {argument: store.stat(argument)}
                return
            except stores.NotFound:
                pass
            except CallError as error:  # S3 also denies a key that is not there, outside what may be listed
                denied = MrtreeError(f"cannot read the input {printable(argument)}: {error}")
        empty = True
        for spelled, page in self._glob(argument) if globbed else self._folder(argument):
            empty = empty and not page
            yield spelled, page
        if empty and denied:
            raise denied
        # A bucket, or a prefix with its final slash, is a folder that may be empty.
        may_be_empty = (argument.endswith("/") or argument.count("/") == 2) and not urls.is_http(argument)
        if empty and not globbed and not may_be_empty:
            raise MrtreeError(f"cannot read the input {printable(argument)}: no such object or folder")

    def _folder(self, url: str) -> Iterator[tuple[int, dict[str, Stamp]]]:
        prefix = url if url.endswith("/") else url + "/"
        return ((len(prefix), page) for page in self.store(url).list(prefix))

    def _glob(self, pattern: str) -> Iterator[tuple[int, dict[str, Stamp]]]:
        prefix = re.split(r"[*?[]", pattern, maxsplit=1)[0]
        if prefix.count("/") < 3:
            raise MrtreeError(f"{printable(pattern)}: the name of a bucket cannot be a glob")
        store = self.store(prefix)
        from fsspec.utils import glob_translate

        spelled = prefix.rfind("/") + 1
        # As in a local glob, ** is special only as a whole part, and a folder that matches is walked.
        parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern[spelled:].split("/")]
        rest = "/".join(parts).rstrip("/")
        forms = [rest + "/**"] if pattern.endswith("/") else [rest, rest + "/**"]
        matches = re.compile("|".join(map(glob_translate, forms))).match
        names_hidden = any(part.startswith((".", "_")) for part in parts)
        for page in store.list(prefix):
            found = {url: stamp for url, stamp in page.items() if matches(url[spelled:])}
            yield max(map(len, found), default=0) if names_hidden else spelled, found


class ObjectReader:
    """The `Reader` of an object. The longer it is read in order, the further ahead each request reaches."""

    def __init__(self, store: stores.Store, url: str, stamp: Stamp, stop: int) -> None:
        self.stamp = stamp
        self._store, self._url, self._stop = store, url, stop
        self._start, self._data = 0, b""
        self._ahead = _LEAST_AHEAD

    def read_at(self, start: int, length: int) -> bytes:
        at = start - self._start
        held = self._data[at : at + length] if at >= 0 else b""
        if len(held) == length:
            return held
        in_order = bool(self._data) and 0 <= at <= len(self._data) + _LEAST_AHEAD
        self._ahead = min(4 * self._ahead, _MOST_AHEAD) if in_order else _LEAST_AHEAD
        start, length = start + len(held), length - len(held)
        stop = max(start + length, min(start + self._ahead, self._stop))
        self._start, self._data = start, self._store.read(self._url, self.stamp, start, stop)
        return held + self._data[:length]

    def close(self) -> None:
        self._data = b""
