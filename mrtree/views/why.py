"""The lines of `mrtree why`: a key's value, and a tree of the shards and inputs that made it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from mrtree.errors import MrtreeError
from mrtree.inspection import why
from mrtree.inspection.ranking import is_number
from mrtree.inspection.stored import keys_of, run_of
from mrtree.store.jobs import StoredJob
from mrtree.text import count, printable
from mrtree.views.lines import Line, crop, paragraph, table, tail
from mrtree.views.values import shown, shown_key

# From the store's kept entries, a key and the result's rows, to the lines that trace a model's answers.
ModelTrace = Callable[..., Iterator[str] | None]


def why_lines(job: StoredJob, key: str, everything: bool, width: int, trace: ModelTrace) -> Iterator[Line]:
    if job.record.uses_model and (chain := _model_chain(job, key, trace)):
        yield from (it for line in chain for it in paragraph(line))
        return
    for number, account in enumerate(why.accounts(job, key, everything)):
        yield from [[]] * bool(number) + _account(account, width)


def _model_chain(job: StoredJob, key: str, trace: ModelTrace) -> Iterator[str] | None:
    last = why.finished_stages(job)[-1]
    rows = ((it, None) for it in keys_of(job, run_of(job, last, last.root) or ()))
    chain = trace(job.look_up, key, rows)
    if not chain and job.record.shape != "pairs":
        raise MrtreeError(
            f"no row or document in the result of {job.record.id} is called {key!r}. "
            f"Any that was left out is listed by: {job.command('status')}"
        )
    return chain


def _account(account: why.Account, width: int) -> list[Line]:
    results = account.result or [account.root.value]
    value = shown(results[0] if len(results) == 1 else results, width)
    head: Line = [(shown_key(account.key), "bold"), (f" in {account.stage}" if account.stage else "", "dim")]
    rows = list(_rows(account.root, "", "", width))
    numbers = (1,) if is_number(account.root.value) else ()
    lines: list[Line] = [[*head, (" = ", "dim"), (value, "cyan")]]
    if account.records:
        lines = [[*head, (": ", "dim"), (count(account.root.value, "record"), "cyan")]]
        lines += [[(f"  {shown(record, width - 2)}", "")] for record in account.records]
    lines += [[], *table(rows, right=numbers)]
    remarks = paragraph("\n".join(account.remarks), "dim") if account.remarks else []
    return [crop(line, width) for line in lines] + ([[], *remarks] if remarks else [])


def _rows(part: why.WhyNode, branch: str, indent: str, width: int) -> Iterator[list[Line]]:
    name = tail(printable(part.name), max(width * 3 // 5 - len(branch), 10))
    value = shown(part.value, width // 2)
    yield [[(branch, "dim"), (name, "")], [(value, "cyan")], [(printable(part.note), "dim")]]
    for number, child in enumerate(part.parts, 1):
        fork, stem = ("└─ ", "   ") if number == len(part.parts) and not part.more else ("├─ ", "│  ")
        yield from _rows(child, indent + fork, indent + stem, width)
    if part.more:
        yield [[(f"{indent}└─ {part.more}", "dim")], [], []]
