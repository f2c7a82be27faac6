"""What a job's id and the fingerprints of its code are made of."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import chain

from mrtree.errors import MrtreeError
from mrtree.loader import JOB_MODULE, Loaded, job_folder, job_name
from mrtree.options import Options
from mrtree.plan.stage import JobSpec
from mrtree.plan.tasks import fingerprint
from mrtree.sources.local import Filters, Walker
from mrtree.store.results import CodeVersion
from mrtree.worker.scan import file_digest

_CODE = ("the job", "the module ")  # the grounds that `map_version` stands in for


def job_id(spec: JobSpec, sources: Sequence[str], options: Options) -> str:
    if options.name:
        return options.name
    filters = options.include, options.exclude, options.hidden
    digest = fingerprint(spec.kind, spec.target, sorted(spec.settings.items()), filters, sources)
    name = re.sub(r"[^A-Za-z0-9_]+", "-", job_name(spec)).strip("-")[:40] or "job"
    return f"{name}-{digest.hex()[:6]}"


def grounds(loaded: Loaded) -> dict[str, str]:
    """A hash of each thing that the results depend on beside the inputs, under the words that name it."""
    spec, plan = loaded.spec, loaded.plan
    found: dict[str, object] = {
        "the job file" if name == JOB_MODULE else f"the module {name}": source
        for name, (_, source) in loaded.sources.items()
    }
    if spec.kind == "pickle":
        found["the job"] = spec.version
    elif spec.kind in ("builtin", "pipeline"):
        path = sys.modules[f"mrtree.jobs.{spec.target}"].__file__ if spec.kind == "builtin" else spec.target
        found["the job"] = list(_contents(path or ""))
    if spec.kind != "shell":  # whose stages each have their own command for a version
        found |= {f"the parameter {name}": value for name, value in spec.settings.items()}
    for path in plan.depends:
        # A relative path may be meant from the working folder or from the job's.
        places = dict.fromkeys(
            os.path.abspath(os.path.join(base, path)) for base in ("", job_folder(spec) or "")
        )
        if not (present := list(filter(os.path.exists, places))):
            raise MrtreeError(f"the job depends on {path}, which does not exist")
        found[f"the file {path}"] = [list(_contents(place)) for place in present]
    found |= {f"the variable {name}": os.environ.get(name) for name in plan.env}
    first = plan.stages[0]
    found["the reading options"] = first.each, first.reading.encoding, first.reading.delimiter
    return {words: fingerprint(value).hex() for words, value in sorted(found.items())}


def _contents(path: str) -> Iterator[tuple[str, bytes]]:
    walker = Walker(Filters((), ["__pycache__"]), hidden=True, forbids=lambda path: False)
    for file in filter(
        os.path.isfile, chain.from_iterable(walker.walk(path)) if os.path.isdir(path) else [path]
    ):
        yield file[len(path) :], file_digest(file, os.path.getsize(file))


def changes(before: dict[str, str], now: dict[str, str]) -> list[str]:
    return [words for words in {**now, **before} if before.get(words) != now.get(words)]


def eras(
    loaded: Loaded, options: Options, grounds: dict[str, str], epoch: str, chunk_size: int | None
) -> list[CodeVersion]:
    """One for each stage."""
    model = options.model, options.context_tokens
    code = [ground for ground in grounds.items() if ground[0].startswith(_CODE)]
    rest = [ground for ground in grounds.items() if not ground[0].startswith(_CODE)]
    return [
        CodeVersion(
            fingerprint(
                *(epoch, index, stage.each, chunk_size, rest),
                *(_version(stage.map_version, code), model if stage.costly else None),
            ),
            fingerprint(_version(stage.reduce_version, code)),
        )
        for index, stage in enumerate(loaded.plan.stages)
    ]


def _version(given: str | None, code: object) -> object:
    return code if given is None else given


def keeping(current: CodeVersion, saved: Sequence[CodeVersion]) -> list[CodeVersion]:
    """The eras of a stage that keeps what older code has done; see `store.ledger.Ledger`."""
    if not saved or saved[0] == current:
        return list(saved) or [current]
    return [current, CodeVersion(fingerprint(current.map, list(map(tuple, saved))), current.reduce), *saved]


def sees_roots(loaded: Loaded) -> bool:
    """Whether the job may read `source().root`. If not, it need not care which argument named an input."""
    texts = [source for _, source in loaded.sources.values()] + [loaded.spec.payload]
    return all(any(word in text for text in texts) for word in (b"source", b"root"))
