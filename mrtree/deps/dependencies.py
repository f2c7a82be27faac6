"""The things other than inputs that results depend on. Each has a label for messages, and a digest.

`resume` compares a job's dependencies with those of its last run by label, so labels must not change.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from mrtree.deps.files import contents, file_digest
from mrtree.deps.hashing import cache_key
from mrtree.errors import MrtreeError


class Value(NamedTuple):
    """A plain value: a parameter, an option, or source code that has been read."""

    label: str
    value: object

    def digest(self) -> bytes:
        return cache_key(self.value)


class Variable(NamedTuple):
    """An environment variable, which may be unset. Bash exports a function as one too."""

    name: str

    @property
    def label(self) -> str:
        if self.name.startswith("BASH_FUNC_"):
            return f"the function {self.name.removeprefix('BASH_FUNC_').rstrip('%()')}"
        return f"the variable {self.name}"

    def digest(self) -> bytes:
        return cache_key(os.environ.get(self.name))


class Revision(NamedTuple):
    """A part of mrtree, such as a built-in job or a fold. Its number is raised when its results change."""

    name: str
    number: int

    @property
    def label(self) -> str:
        return f"mrtree's {self.name}"

    def digest(self) -> bytes:
        return cache_key(self.number)


class FileDependency(NamedTuple):
    """The content of a file or folder. A relative path counts from the working folder and from `base`."""

    label: str
    path: str
    base: str = ""

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(os.path.abspath(os.path.join(it, self.path)) for it in ("", self.base)))

    def digest(self) -> bytes:
        if not (present := list(filter(os.path.exists, self.paths))):
            raise MrtreeError(f"the job depends on {self.path}, which does not exist")
        return cache_key(list(map(contents, present)))


class Program(NamedTuple):
    """The content of the program that a name finds on PATH, if it finds one."""

    name: str

    @property
    def label(self) -> str:
        return f"the program {self.name}"

    @property
    def paths(self) -> tuple[str, ...]:
        """Each place where it is looked for, up to where it is found."""
        places = [os.path.abspath(os.path.join(folder, self.name)) for folder in os.get_exec_path()]
        found = (at for at, it in enumerate(places, 1) if os.path.isfile(it) and os.access(it, os.X_OK))
        return tuple(it for it in places[: next(found, None)] if not os.path.isdir(it))

    def digest(self) -> bytes:
        for path in self.paths[-1:]:
            if os.access(path, os.R_OK):
                return file_digest(path)
            if os.path.exists(path):  # it can be run but not read
                return cache_key(os.path.getsize(path), os.path.getmtime(path))
        return cache_key(None)


def command_version(text: str, scripts: Iterable[str]) -> str:
    """Return the hash of a shell command and of the script files that it names."""
    return cache_key(text, [(path, file_digest(path)) for path in scripts]).hex()
