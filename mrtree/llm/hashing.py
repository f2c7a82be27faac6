"""The hash of a JSON-like value: a request, a row or an operation's settings.

Stored answers, the ends of batches and the ids of `split` all follow from it, so it must never change.
"""

from __future__ import annotations

import json
from hashlib import blake2b
from typing import Any

from mrtree.output import NoForm, to_json


def content_hash(*parts: Any) -> bytes:
    """Return a 20-byte hash of any values. One with no JSON form is hashed by its `repr`."""
    try:
        data = to_json(parts)
    except NoForm:
        data = json.dumps(parts, default=repr, skipkeys=True).encode()
    return blake2b(data, digest_size=20).digest()
