"""All of a job's inputs as one list, for callers that need no pages."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from mrtree.options import Options
from mrtree.sources.compression import STDIN
from mrtree.sources.listing import InputListing


@dataclass(frozen=True)
class Manifest:
    names: list[str]  # as the user spelled them
    roots: list[tuple[int, str]]  # (index of its first name, INPUT argument or manifest file)
    hidden: int  # entries that were skipped for their leading dot
    sources: tuple[str, ...]  # where the inputs come from, for the job's id
    filtered: int = 0  # files that were named as arguments, and that a filter left out

    @property
    def has_stdin(self) -> bool:
        return any(self.names[first : first + 1] == [STDIN] for first, _ in self.roots)


def list_inputs(arguments: Sequence[str], options: Options, *, each: str, never: Sequence[str]) -> Manifest:
    import tempfile

    from mrtree.formats.manifests import rows

    names: list[str] = []
    roots: list[tuple[int, str]] = []
    with tempfile.TemporaryDirectory() as folder:
        spool = os.path.join(folder, "manifest")
        listing = InputListing(
            arguments, options, values=each == "value", never=never, spool=spool, read_rows=rows
        )
        for page in listing.pages():
            if not roots or roots[-1][1] != page.root:
                roots.append((len(names), page.root))
            names += page.names
    return Manifest(names, roots, listing.hidden, listing.sources, listing.filtered)
