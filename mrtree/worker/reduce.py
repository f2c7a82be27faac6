"""The `Merge` task: one key range of a shard's runs, joined and sealed; at the root, presented too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

from mrtree.blocks.codec import Columns, Run
from mrtree.blocks.folds import Broken, Fold
from mrtree.blocks.merge import merge
from mrtree.blocks.tables import all_ints
from mrtree.blocks.writer import RunWriter
from mrtree.errors import CallError
from mrtree.plan.key_ranges import WIDEST
from mrtree.plan.tasks import Cause, Merge, TaskFailure
from mrtree.text import brief_repr, count
from mrtree.worker.errors import blame, broken
from mrtree.worker.link import BASE, CALLING, IDLE, OFFSET, PHASE, Link
from mrtree.worker.messages import Done, StageTask
from mrtree.worker.pairs import stored_size

_LISTED = 100  # failed keys


class MergeRunner:
    def __init__(self, order: StageTask, fold: Fold, link: Link) -> None:
        assert isinstance(order.task, Merge)
        self._order, self._task, self._fold, self._link = order, order.task, fold, link
        self._failures: list[TaskFailure] = []
        self._failed = 0
        self._slowest: tuple[float, Any] = 0.0, None

    def run(self) -> Done:
        began, task, fold = perf_counter(), self._task, self._fold
        # A list that is the result as it is may stay in its own blocks. Any other result is a user's value.
        states = not task.root or fold.is_plain
        for_stage = task.root and self._order.for_stage
        final = task.root and not for_stage
        writer = RunWriter(
            self._link, keyed=True, fold=fold if states else None, for_stage=for_stage, final=final
        )
        run: Run = ()
        try:
            for columns in self._merge(self._narrowed(task.runs)):
                writer.add(*self._finish(*columns))
            run = writer.finish()
        except Exception as error:  # such as a value that cannot be unpickled after all
            self._failures.append(TaskFailure(0, 0, blame(error)))
        if self._failed > _LISTED:
            self._failures.append(
                TaskFailure(0, 0, Cause(f"{count(self._failed - _LISTED, 'more key')} failed"))
            )
        seconds, key = self._slowest
        slowest = [(seconds, brief_repr(key))] if seconds else []
        return Done(self._order.id, perf_counter() - began, slowest, run, self._failures)

    def _merge(self, runs: Sequence[Run]) -> Iterator[Columns]:
        return merge(runs, self._fold, self._link, self._task.low, self._task.high, broken)

    def _narrowed(self, runs: Sequence[Run]) -> Sequence[Run]:
        while len(runs) > WIDEST:
            runs = [self._joined(runs[at : at + WIDEST]) for at in range(0, len(runs), WIDEST)]
        return runs

    def _joined(self, runs: Sequence[Run]) -> Run:
        writer = RunWriter(self._link, keyed=True, fold=self._fold)
        for columns in self._merge(runs):
            writer.add(*columns)
        return writer.finish()

    def _finish(self, keys: list[Any], states: list[Any]) -> Columns:
        fold, root = self._fold, self._task.root
        if fold.adds and all_ints(states):
            return keys, states
        unchanged = not root or fold.is_plain
        if unchanged and Broken not in map(type, states) and fold.is_sealed(states):
            return keys, states
        states = self._sealed(keys, states)
        if fold.runs_user_code and not self._can_store(states):
            states = [self._storable(state) for state in states]
        if Broken in map(type, states):
            states = [
                self._reported(*row) if type(row[1]) is Broken else row[1]
                for row in zip(keys, states, strict=True)
            ]
            if root:
                keys = [key for key, state in zip(keys, states, strict=True) if type(state) is not Broken]
                states = [state for state in states if type(state) is not Broken]
        return keys, states

    def _sealed(self, keys: list[Any], states: list[Any]) -> list[Any]:
        fold, task, cursor = self._fold, self._task, self._link.cursor
        named = task.alone or self._order.timeout is not None  # naming each key costs too much to do always
        cursor.slots[BASE] += len(keys)
        cursor.slots[PHASE] = CALLING if fold.runs_user_code else IDLE
        sealed, then = [], perf_counter()
        for cursor.slots[OFFSET], (key, state) in enumerate(zip(keys, states, strict=True), -len(keys)):
            if named:
                cursor.show_key(brief_repr(key))
            try:
                if type(state) is not Broken:
                    state = fold.seal(key, state, task.leaf)
                    if task.root:
                        state = fold.present(key, state)
            except BaseException as error:
                state = broken(error) if self._failed < _LISTED else Broken(blame(error, False).error)
            sealed.append(state)
            now = perf_counter()
            if now - then > self._slowest[0]:
                self._slowest = now - then, key
            then = now
        cursor.slots[PHASE] = IDLE
        cursor.show_key("")
        return sealed

    def _can_store(self, states: list[Any]) -> bool:
        try:
            return bool(stored_size(states, self._link))
        except CallError:
            return False

    def _storable(self, state: Any) -> Any:
        try:
            stored_size([state], self._link)
        except CallError as error:
            return broken(error)
        return state

    def _reported(self, key: Any, state: Broken) -> Broken:
        if not state.reported:
            self._failed += 1
            if self._failed <= _LISTED:
                self._failures.append(
                    TaskFailure(0, 0, Cause(state.error, state.detail), key=brief_repr(key))
                )
        return Broken("", reported=True)
