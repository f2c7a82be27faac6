"""Tests on URLs that need no import of fsspec."""

import os
import re

from mrtree.errors import UsageError
from mrtree.text import printable

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_CHAIN = re.compile("::" + _SCHEME.pattern)
_SAME_STORE = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "local": "file"}


def is_url(name: str) -> bool:
    """Return whether `name` starts with a scheme such as `s3://`."""
    return "://" in name and _SCHEME.match(name) is not None


def canonical(name: str) -> str:
    """Return one spelling for all the URLs of a file, to compare them by. That of `file://` is its path."""
    if not is_url(name):
        return name
    scheme, _, rest = name.partition("://")
    scheme = _SAME_STORE.get(scheme.lower(), scheme.lower())
    return rest if scheme == "file" else f"{scheme}://{rest}"


def resolved(name: str) -> str:
    """Return a name's `canonical` spelling, with every link in a local path followed."""
    name = canonical(name)
    return name if is_url(name) else os.path.realpath(name)


def is_http(url: str) -> bool:
    """Return whether a URL is a web address, in which `?` starts a query and is not a glob."""
    return url[:8].lower().startswith(("http://", "https://"))


def check(url: str) -> None:
    """Refuse a URL that holds a password, since names are stored and shown, or that chains protocols."""
    scheme, _, rest = url.partition("://")
    user, at, host = rest.partition("/")[0].rpartition("@")
    if at and ":" in user:
        raise UsageError(
            f"the URL of {scheme}://{printable(host)} holds a password, which would be stored and shown; "
            "put it in the environment or in fsspec's configuration"
        )
    if _CHAIN.search(rest):
        raise UsageError(f"{printable(url)} chains protocols; name the archive itself, and pass --members")
