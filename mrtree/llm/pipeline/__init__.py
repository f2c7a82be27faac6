"""A DocETL pipeline as a `Program`.

The coordinator and each worker build their own, so building is quick, reads no dataset and calls nothing.
Every mistake that the text of a pipeline can show is raised here, with its place.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from mrtree.llm import extras

if TYPE_CHECKING:
    from mrtree.options import Options
    from mrtree.plan.stage import Plan


def build(path: str, options: Options) -> Plan:
    extras.need("llm", "a pipeline")
    from mrtree.llm.pipeline.compiler import compile_pipeline
    from mrtree.llm.pipeline.config import load

    return compile_pipeline(*load(path), options)
