"""TODO"""

from __future__ import annotations

import json
from hashlib import blake2b
from typing import Any

from mrtree.output import NoForm, to_json


def content_hash(*parts: Any) -> bytes:
    try:
        data = to_json(parts)
    except NoForm:
        data = json.dumps(parts, default=repr, skipkeys=True).encode()
    return blake2b(data, digest_size=20).content_hash()
