"""Outputs at URLs. A file is written locally and then uploaded, so that it appears whole or not at all.

A version is a string that changes whenever its object does. Every failure is a `MrtreeError`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mrtree.errors import CallError, MrtreeError, UsageError
from mrtree.sources.stamps import Stamp
from mrtree.sources.stores import NotFound, connect
from mrtree.text import printable


def check(url: str) -> None:
    """Raise if the client is not installed, the credentials are missing or the bucket does not exist."""
    if url.endswith("/") or url.count("/") < 3:
        raise UsageError(f"cannot write to {printable(url)}: it names a folder, not a file")
    connect(url).check_writable(url)


def upload(path: str, url: str) -> str:
    """Copy a local file to `url` and return its version, which is empty if it may not be read back."""
    store = connect(url)
    with _naming("write", url):
        store.upload(path, url)
    try:
        return _version(store.stat(url))
    except CallError:
        return ""


def version(url: str) -> str | None:
    """Return the version of the object at `url`, or None if there is none."""
    with _naming("read", url):
        try:
            return _version(connect(url).stat(url))
        except NotFound:
            return None


def versions(folder: str) -> dict[str, str]:
    """Return the version of every object below a folder, by URL."""
    pages = connect(folder).list(folder if folder.endswith("/") else folder + "/")
    return {url: _version(stamp) for page in pages for url, stamp in page.items()}


def remove(url: str) -> None:
    """Remove an object, if it exists."""
    with _naming("remove", url):
        connect(url).remove(url)


def _version(stamp: Stamp) -> str:
    return "{:x}:{:x}:{:x}".format(*stamp[::2])


@contextmanager
def _naming(verb: str, url: str) -> Iterator[None]:
    try:
        yield
    except CallError as error:
        raise MrtreeError(f"cannot {verb} {printable(url)}: {error}") from None
