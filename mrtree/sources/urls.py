"""The test that tells a URL from a local path, without importing fsspec."""

import re

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def is_url(name: str) -> bool:
    """Return whether `name` starts with a scheme such as `s3://`."""
    return "://" in name and _SCHEME.match(name) is not None
