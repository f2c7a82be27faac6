"""From the settings of a pipeline, written in YAML or in Python, to its `Program`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mrtree.errors import UsageError
from mrtree.llm import steps
from mrtree.llm.client.session import Session
from mrtree.llm.pipeline.compiling import Compiler
from mrtree.llm.places import Place
from mrtree.llm.steps import Row, Step
from mrtree.options import Options
from mrtree.plan.stage import Plan


def compile_pipeline(given: Any, place: Place, options: Options) -> Plan:
    if options.each:
        raise UsageError("--each is not for a pipeline, whose dataset says how it is read")
    compiler = Compiler(given, place, options, Session)
    chain, session = compiler.main, compiler.session

    def check_datasets() -> None:
        for each in compiler.chains:
            each.dataset.check(each.fields)

    def check() -> None:
        check_datasets()
        session.check()

    def estimate(arguments: Iterator[Any]) -> Iterator[str]:
        from mrtree.llm.estimate import CountingSession

        check_datasets()
        counting = Compiler(given, place, options, CountingSession)
        assert isinstance(counting.session, CountingSession)
        reading = Step(chain.dataset.name, lambda row: chain.dataset.rows_of(row.data, row.name))
        read = (Row(argument, f"row {at}", "") for at, argument in enumerate(arguments, 1))
        return counting.session.lines([reading, *counting.main.steps], read)

    return Plan(
        steps.stages(chain.dataset.step, chain.dataset.each, chain.steps, session),
        shape="records",
        max_workers=session.max_workers if session.routes else None,
        depends=tuple(
            each.dataset.path for each in compiler.chains if each is not chain and each.dataset.path
        ),
        inputs=chain.dataset.inputs,
        output=compiler.output,
        notices=tuple(dict.fromkeys(compiler.notices)),
        uses_model=True,
        check=check,
        estimate=estimate,
        depth=steps.depth,
    )
