"""A DocETL pipeline as a `Program`.

The coordinator and each worker build their own, so building is quick, reads no dataset and calls nothing.
Every mistake that the text of a pipeline can show is raised here, with its place.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from mrtree.errors import CallError, MrtreeError
from mrtree.inputs.file import File
from mrtree.llm import extras
from mrtree.llm.places import Path, Place

if TYPE_CHECKING:
    import yaml

    from mrtree.options import Options
    from mrtree.planning.stages import Program


def build(path: str, options: Options) -> Program:
    extras.need("llm", "a pipeline")
    from mrtree.llm.compiling import compile_pipeline

    return compile_pipeline(*_read(path), options)


def _read(path: str) -> tuple[Any, Place]:
    import yaml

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
