"""A model as the reducer of any `Job`: what is below it is reduced exactly, and the model writes the top."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mrtree.errors import UsageError
from mrtree.llm import extras

if TYPE_CHECKING:
    from mrtree.llm.plans import Plan
    from mrtree.llm.steps import Row
    from mrtree.options import Options

# The settings of a reduce that say how a group is read. The others are about a pipeline's rows.
_SETTINGS = (
    "output model associative fold_prompt fold_batch_size merge_prompt merge_batch_size validate "
    "num_retries_on_validate_failure gleaning agent timeout max_retries_per_timeout "
    "litellm_completion_kwargs verbose"
)
_lock = threading.Lock()


def reducer(prompt: str, **settings: Any) -> Callable[[Any, Iterable[Any]], Any]:
    """For `Job(reducer=...)`. The templates see the key as `reduce_key`, and its values as `inputs`.

    A key's result is a text or, with `output={"schema": ...}`, a dict. `settings` are those of a reduce.
    """
    extras.need("llm", "llm.reducer")
    from mrtree import llm
    from mrtree.llm.places import choices

    if unknown := sorted(settings.keys() - _SETTINGS.split()):
        raise UsageError(
            f"llm.reducer has no setting {unknown[0]!r}; {choices(unknown[0], _SETTINGS.split())}"
        )
    return _ModelReducer({"prompt": prompt, "model": llm.default_model, **settings})


class _ModelReducer:
    uses_model = True
    __name__ = "llm.reducer"

    def __init__(self, settings: dict[str, Any]) -> None:
        from mrtree.options import Options

        self._settings = settings
        self._plans: dict[Options, Plan] = {}
        self.concurrency = self._plan(
            Options()
        ).asker.session.limits.concurrency  # and a mistake is raised now

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._settings,)

    def check(self, options: Options) -> None:
        self._plan(options).asker.session.check()

    def __call__(self, key: Any, values: Iterable[Any]) -> Any:
        from mrtree.llm import trace
        from mrtree.worker import context

        plan = self._plan(context.options())
        outcome = plan.reduce(_Numbered(values), key)
        trace.keep(context.remember, outcome.origin, trace.key_for(key))
        return outcome.answer

    def _plan(self, options: Options) -> Plan:
        with _lock:
            if options not in self._plans:
                self._plans[options] = _plan(self._settings, options)
            return self._plans[options]


def _plan(settings: dict[str, Any], options: Options) -> Plan:
    from mrtree.llm.client.session import Defaults, Session
    from mrtree.llm.pipeline import config
    from mrtree.llm.pipeline.fields import Fields
    from mrtree.llm.pipeline.operators.reducing import plan_for
    from mrtree.llm.pipeline.operators.scope import Scope, system_message
    from mrtree.llm.places import Place

    place = Place().named("llm.reducer")
    whole = {
        "name": "llm.reducer",
        "type": "reduce",
        "reduce_key": "_all",
        "output": {"schema": {"text": "str"}},
    }
    op = config.Reduce.read(whole | settings, place, [])
    if op.output.lineage:
        raise (place / "output" / "lineage").mistake("is for a pipeline's rows")

    def refuse(notice: str) -> None:
        raise UsageError(notice)

    scope = Scope(
        place, Session(options, Defaults()), Fields(unknown=True), system_message(None), False, None, refuse
    )
    return plan_for(op, scope.types(op.output) if settings.get("output") else None, op.output.mode, scope)


@dataclass(frozen=True)
class _Numbered:
    values: Iterable[Any]

    def __iter__(self) -> Iterator[Row]:
        from mrtree.llm.steps import Row
        from mrtree.text import shorten

        for at, value in enumerate(self.values, 1):
            yield Row(value, f"value {at}", shorten(repr(value), 120))
