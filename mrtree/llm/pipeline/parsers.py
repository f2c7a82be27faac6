"""A dataset's `parsing`: steps that read the files which its rows name, or run the pipeline's own code."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from mrtree.errors import CallError
from mrtree.llm.pipeline.datasets import whole_text
from mrtree.llm.pipeline.fields import Fields
from mrtree.llm.pipeline.operators.code import function_in
from mrtree.llm.places import Place, choices
from mrtree.llm.steps import Row, Step
from mrtree.sources.file import File

_PARSERS = {"txt_to_string": ".txt", "docx_to_string": ".docx"}


def parser(
    given: dict[str, Any], place: Place, tools: Mapping[str, tuple[str, Place]], fields: Fields
) -> Step:
    arguments = dict(given)
    name = str(arguments.pop("function", ""))
    arguments.update(arguments.pop("function_kwargs", None) or {})
    if name in tools:
        parse = partial(function_in(*tools[name], name), **arguments)
        fields.unknown = True
    elif name in _PARSERS:
        keys: dict[str, Any] = {key: str(arguments.pop(key, "text")) for key in ("input_key", "output_key")}
        if arguments:
            raise (place / next(iter(arguments))).mistake("unknown key; there are input_key, output_key")
        fields.need([keys["input_key"]], place / "input_key")
        fields.write([keys["output_key"]])
        parse = partial(_read_named_file, _PARSERS[name], **keys)
    else:
        raise (place / "function").mistake(
            f"the parser {name!r} is not supported; {choices('', [*_PARSERS, *tools])}"
        )

    def apply(row: Row) -> Iterator[Row]:
        for more in parse(dict(row.data)):
            if not isinstance(more, dict):
                raise CallError(place.says(f"{name} must give dicts, not a {type(more).__name__}"))
            yield row._replace(data={**row.data, **more})

    # A parser reads files that the manifest does not list, so nothing would show that one had changed.
    return Step(name, apply, version=(given, tools.get(name, "")[:1]), fresh=True)


def _read_named_file(suffix: str, row: dict[str, Any], input_key: str, output_key: str) -> Sequence[Any]:
    if not isinstance(path := row.get(input_key), str):
        raise CallError(f"the field {input_key!r} does not hold the name of a file")
    try:
        return [{output_key: whole_text(File(path), suffix)}]
    except (CallError, OSError) as error:
        raise CallError(f"{path}: {getattr(error, 'strerror', None) or error}") from None
