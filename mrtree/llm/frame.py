"""The Python form of a pipeline. It makes the settings that a YAML file would, and runs them alike."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from mrtree.llm import extras


@dataclass(frozen=True)
class Frame:
    """A dataset and operations on it. Each method takes its operation's YAML keys, and runs nothing."""

    _dataset: Mapping[str, Any] = field(repr=False)
    _operations: tuple[Mapping[str, Any], ...] = ()

    def map(self, **settings: Any) -> Frame:
        return self._then("map", settings)

    def filter(self, **settings: Any) -> Frame:
        return self._then("filter", settings)

    def unnest(self, **settings: Any) -> Frame:
        return self._then("unnest", settings)

    def reduce(self, **settings: Any) -> Frame:
        return self._then("reduce", settings)

    def _then(self, kind: str, settings: Mapping[str, Any]) -> Frame:
        extras.need("llm", "a pipeline")
        from mrtree.llm.pipeline.compiling import read_operation
        from mrtree.llm.places import Place

        number = sum(each["type"] == kind for each in self._operations) + 1
        operation = {"name": f"{kind}_{number}", **settings, "type": kind}
        read_operation(operation, Place(), [])  # so that a mistake is raised on the line that makes it
        return replace(self, _operations=(*self._operations, operation))

    def collect(self, **options: Any) -> list[dict[str, Any]]:
        """Run, with the options of `mrtree.run`, and return the rows. Failures raise `mrtree.Incomplete`.

        Calls cost money, so the store is kept even without a `name`: one for each script and dataset.
        """
        extras.need("llm", "a pipeline")
        from mrtree import api, llm
        from mrtree.llm.digests import digest
        from mrtree.llm.pipeline.program import compile_pipeline
        from mrtree.llm.places import Place

        step = {"name": "frame", "input": "rows", "operations": [each["name"] for each in self._operations]}
        pipeline = {
            "default_model": llm.default_model,
            "datasets": {"rows": dict(self._dataset)},
            "operations": [dict(each) for each in self._operations],
            "pipeline": {"steps": [step]},
        }
        path = self._dataset["path"] if self._dataset["type"] == "file" else ""
        script = getattr(sys.modules["__main__"], "__file__", "")
        options.setdefault("name", f"llm-{digest(os.path.abspath(script), os.path.abspath(path)).hex()[:8]}")
        result = api.run_program(partial(compile_pipeline, pipeline, Place()), [], **options)
        return [row for _, row in result.items()]


def _read(path: str | os.PathLike[str]) -> Frame:
    return Frame({"type": "file", "path": os.fspath(path)})


def read_json(path: str | os.PathLike[str]) -> Frame:
    """The rows of a JSON array, or of JSON Lines."""
    return _read(path)


def read_csv(path: str | os.PathLike[str]) -> Frame:
    return _read(path)


def read_parquet(path: str | os.PathLike[str]) -> Frame:
    return _read(path)


def read_dir(path: str | os.PathLike[str]) -> Frame:
    """A row of `path`, `filename` and `text` for each document in a folder."""
    return _read(path)


def from_list(rows: Iterable[Mapping[str, Any]]) -> Frame:
    return Frame({"type": "memory", "path": [dict(row) for row in rows]})
