"""The parts of an input's name that placeholders stand for, in a command or a --map-output pattern."""

import os
import re
from collections.abc import Callable, Mapping


def without_suffix(name: str) -> str:
    """Remove a name's last suffix. As in GNU parallel, all of `.bashrc` is a suffix."""
    return re.sub(r"\.[^/.]*\Z", "", name)


NAME_PARTS: Mapping[str, Callable[[str], str]] = {
    "{}": str,
    "{.}": without_suffix,
    "{/}": os.path.basename,
    "{//}": lambda name: os.path.dirname(name.rstrip("/") or name) or ".",
    "{/.}": lambda name: without_suffix(os.path.basename(name)),
}
