"""Records what each answer was made from, and draws that for `mrtree why`.

An `Origin` is an input's name, a model's answer with the origins of what it read, or the key under which such
an answer is stored. A row carries its origin along. A reduce stores its own, so that a row stays small.
"""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from mrtree.blocks import codec
from mrtree.llm.hashing import content_hash
from mrtree.plan.stage import LookUp
from mrtree.text import printable, shorten

_SHOWN = 240  # characters of an answer


class Answered(NamedTuple):
    """The start of a model's answer, and the origins of what it read. It is stored under this name."""

    label: str
    text: str
    below: tuple[Origin, ...]


Origin: TypeAlias = str | Answered | bytes
Keep = Callable[[bytes, bytes], None]


class ResultKey(NamedTuple):
    """The key of a row of a model job's result, stored as a plain tuple. Only the value is written out."""

    name: str  # the row's reduce key, or its place in the dataset
    depth: int
    origin: str | bytes


def answered(label: str, answer: Any, below: Iterable[Origin]) -> Answered:
    """Return the origin of an answer."""
    text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False, default=str)
    return Answered(label, shorten(" ".join(text.split()), _SHOWN), tuple(below))


def store(keep: Keep, origin: Origin, key: bytes | None = None) -> str | bytes:
    """Store an origin that is an answer, or any origin under `key`, and return what stands for it."""
    if not isinstance(origin, Answered) and key is None:
        return origin
    key = key or content_hash("origin", origin)
    keep(key, pickle.dumps(origin))
    return key


def key_for(key: Any) -> bytes:
    """Return where `llm.reducer` stores the origin of a key's result. The job's rows have no room for it."""
    return content_hash("origin of", key)


def name_of(key: Any) -> str:
    """Return a reduce key as it is typed after `mrtree why ID`."""
    return ", ".join(map(name_of, key)) if isinstance(key, tuple) else str(key)


def lines(look_up: LookUp, key_text: str | None, rows: Iterable[tuple[Any, Any]]) -> Iterator[str] | None:
    """Return lines that draw the answers from the row called `key_text` down to the documents.

    If no row has that name but a document has, they show the paths to that document. Without `key_text`,
    they cover all rows. Returns None if nothing matches. `rows` are the job's result, and are read once.
    """
    roots: list[tuple[str, Origin]] = []
    for key, _ in rows:
        if stored := look_up(key_for(key)):
            roots.append((name_of(key), codec.loads(stored)))
        elif type(key) is tuple and len(key) == len(ResultKey._fields) and isinstance(key[2], str | bytes):
            roots.append((str(key[0]), key[2]))
    if not (chosen := [root for root in roots if key_text in (None, root[0])]):
        leading = ((name, _paths_to(look_up, origin, key_text)) for name, origin in roots)
        chosen = [(name, origin) for name, origin in leading if origin]
    if not chosen:
        return None
    return (
        line
        for name, origin in chosen
        for line in _tree_lines(look_up, Answered(name, "", (origin,)), "", "")
    )


def _load(look_up: LookUp, origin: Origin) -> str | Answered:
    if not isinstance(origin, bytes):
        return origin
    return codec.loads(stored) if (stored := look_up(origin)) else "(no longer stored)"


def _paths_to(look_up: LookUp, origin: Origin, location: str | None) -> Origin | None:
    """Return an origin with only the branches that lead to one input, or None if none does."""
    if isinstance(node := _load(look_up, origin), str):
        return node if node == location else None
    below = tuple(filter(None, (_paths_to(look_up, child, location) for child in node.below)))
    return node._replace(below=below) if below else None


def _tree_lines(look_up: LookUp, origin: Origin, branch: str, indent: str) -> Iterator[str]:
    if isinstance(node := _load(look_up, origin), str):
        yield printable(branch + node)
        return
    yield printable(branch + (f"{node.label}: {node.text}" if node.text else node.label))
    for number, child in enumerate(node.below, 1):
        fork, stem = ("└─ ", "   ") if number == len(node.below) else ("├─ ", "│  ")
        yield from _tree_lines(look_up, child, indent + fork, indent + stem)
