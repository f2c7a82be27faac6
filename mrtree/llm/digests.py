"""Names for content: the keys of the memo, the versions of stages, and seeds."""

import json
from hashlib import blake2b
from typing import Any

from mrtree.output.forms import NoForm, to_json


def digest(*parts: Any) -> bytes:
    try:
        data = to_json(parts)
    except NoForm:
        data = json.dumps(parts, default=repr, skipkeys=True).encode()
    return blake2b(data, digest_size=20).digest()
