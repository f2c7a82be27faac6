"""A pipeline's YAML file: its settings, and the line that each stands on."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import yaml

from mrtree.errors import CallError, MrtreeError
from mrtree.llm.places import Path, Place
from mrtree.sources.file import File


def load(path: str) -> tuple[Any, Place]:
    nearby = os.path.relpath(path)
    place = Place(path if nearby.startswith("..") else nearby)
    try:
        loader = yaml.SafeLoader(File(path).text)
        root = loader.get_single_node()
        if root is None:
            raise place.mistake("the file is empty")
        place = Place(place.file, dict(_lines(root, (), place, set())))
        return loader.construct_document(root), place
    except OSError as error:
        raise MrtreeError(place.says(f"cannot be read: {error.strerror}")) from None
    except CallError:
        raise place.mistake("not UTF-8") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = Place(f"{place.file}:{mark.line + 1}" if mark else place.file)
        raise where.mistake(f"not YAML: {', '.join(filter(None, [error.context, error.problem]))}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise place.mistake(f"not YAML: {error}") from None


def _lines(node: yaml.Node, path: Path, place: Place, seen: set[int]) -> Iterator[tuple[Path, int]]:
    """The line of each setting. Raises on a key that is given twice, where YAML would keep only the last."""
    if id(node) in seen or isinstance(node.value, str):  # an alias has its lines where it was defined
        return
    seen.add(id(node))
    keys = set()
    for at, child in enumerate(node.value):
        marked, value = child if isinstance(child, tuple) else (child, child)
        key, line = str(marked.value) if isinstance(child, tuple) else at, marked.start_mark.line + 1
        if key in keys:
            raise Place(f"{place.file}:{line}").mistake(f"{key} is given twice")
        keys.add(key)
        yield (*path, key), line
        yield from _lines(value, (*path, key), place, seen)
