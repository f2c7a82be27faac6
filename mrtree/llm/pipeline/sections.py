"""A part of a pipeline's settings, and the words for a mistake in one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from mrtree.llm.places import Place, choices
from mrtree.text import shorten


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)
    # Keys that only steer DocETL's optimiser, checkpoints or threads. They get a notice.
    idle: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read(cls, given: Any, place: Place, idle: list[str]) -> Self:
        """Raises `UsageError`. The idle keys that were given are added to `idle`."""
        if isinstance(given, Mapping):
            idle += [key for key in given if key in cls.idle]
            given = {key: value for key, value in given.items() if key not in cls.idle and value is not None}
        try:
            return cls.model_validate(given)
        except ValidationError as errors:
            # A misspelt key is also a missing one, and the misspelling says more.
            error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")
        *outer, key = error["loc"] or [""]
        for part in outer:
            place /= part
        if error["type"] == "missing":
            raise place.mistake(f"{key} is missing")
        if key != "":
            place /= key
        if error["type"] == "extra_forbidden":
            raise place.mistake(_REFUSED.get(str(key)) or f"unknown key; {choices(key, _keys(cls, outer))}")
        wanted = "should be a mapping" if error["type"] in ("model_type", "dict_type") else error["msg"]
        raise place.mistake(f"{wanted.removeprefix('Input ')}, not {shorten(repr(error['input']), 60)}")


_REFUSED = dict.fromkeys(
    ("calibrate", "num_calibration_docs", "pdf_url_key", "cascade", "clustering_method"),
    "not supported",
) | {
    "tools": "not supported; in the Python form, pass agent=llm.Agent(tools)",
    "llm_api_keys": "not supported; put keys in the environment or in .env",
}


def _keys(section: Any, path: Sequence[str | int]) -> list[str]:
    """The keys of the section at `path`."""
    for part in path:
        if part in section.model_fields:
            section = _section_in(section.model_fields[part].annotation) or section
    return [field.alias or name for name, field in section.model_fields.items()]


def _section_in(annotation: Any) -> Any:
    inner = (_section_in(argument) for argument in getattr(annotation, "__args__", ()))
    return annotation if hasattr(annotation, "model_fields") else next(filter(None, inner), None)
