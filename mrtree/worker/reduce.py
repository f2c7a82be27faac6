"""The `Merge` task: joining and sealing one key range of a shard's runs, and at the root presenting it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

from mrtree.blocks.codec import Columns, EncodedBlock, Run, decode
from mrtree.blocks.folds import Broken, Fold
from mrtree.blocks.keys import Rank, rank
from mrtree.blocks.merge import merge_parts
from mrtree.blocks.tables import all_ints
from mrtree.blocks.writer import RunWriter
from mrtree.errors import CallError
from mrtree.plan.key_ranges import WIDEST
from mrtree.plan.tasks import Cause, Merge, TaskFailure
from mrtree.text import brief_repr, count
from mrtree.worker.errors import blame, broken
from mrtree.worker.link import BASE, CALLING, IDLE, OFFSET, PHASE, Link
from mrtree.worker.messages import Done, StageTask
from mrtree.worker.pairs import pickle_values

_LISTED = 100  # failed keys
_LONGEST = 1.7  # seconds of sealing after which the task ends early


class MergeRunner:
    """Runs a `Merge` task.

    A slow one ends early, so that its work is stored. `Done.value` is then the rank of the first key left.
    """

    def __init__(self, stage_task: StageTask, fold: Fold, link: Link) -> None:
        assert isinstance(stage_task.task, Merge)
        self._stage_task, self._task, self._fold, self._link = stage_task, stage_task.task, fold, link
        self._failures: list[TaskFailure] = []
        self._failed = 0
        self._slowest: tuple[float, Any] = 0.0, None
        self._seconds_left = _LONGEST
        self._first_left: Rank | None = None

    def run(self) -> Done:
        began = perf_counter()
        run: Run = ()
        try:
            run = self._write()
        except Exception as error:  # such as a value that cannot be unpickled after all
            self._failures.append(TaskFailure(0, 0, blame(error)))
            self._first_left = None
        if self._failed > _LISTED:
            more = count(self._failed - _LISTED, "more key")
            self._failures.append(TaskFailure(0, 0, Cause(f"{more} failed")))
        seconds, key = self._slowest
        slowest = [(seconds, brief_repr(key))] if seconds else []
        return Done(
            self._stage_task.id, perf_counter() - began, slowest, run, self._failures, value=self._first_left
        )

    def _write(self) -> Run:
        fold, root = self._fold, self._task.root
        # A list that is the result as it is may stay in its own blocks. Any other result is a user's value.
        has_states = not root or fold.is_plain
        for_stage = root and self._stage_task.for_stage
        writer = RunWriter(
            self._link,
            keyed=True,
            fold=fold if has_states else None,
            for_stage=for_stage,
            final=root and not for_stage,
        )
        packed_is_finished = fold.adds or (has_states and not fold.runs_user_code)
        for part in self._merge(self._narrowed(self._task.runs)):
            if not isinstance(part, EncodedBlock):
                writer.add(*self._finish(*part))
            elif packed_is_finished:
                writer.add_block(part)
            else:
                writer.add(*self._finish(*decode(part.data, self._link)))
            if self._first_left is not None:
                break
        return writer.finish()

    def _merge(self, runs: Sequence[Run]) -> Iterator[Columns | EncodedBlock]:
        return merge_parts(runs, self._fold, self._link, self._task.low, self._task.high, broken)

    def _narrowed(self, runs: Sequence[Run]) -> Sequence[Run]:
        """Join neighbouring runs until there are few enough to merge at once."""
        while len(runs) > WIDEST:
            runs = [self._joined(runs[at : at + WIDEST]) for at in range(0, len(runs), WIDEST)]
        return runs

    def _joined(self, runs: Sequence[Run]) -> Run:
        writer = RunWriter(self._link, keyed=True, fold=self._fold)
        for part in self._merge(runs):
            if isinstance(part, EncodedBlock):
                writer.add_block(part)
            else:
                writer.add(*part)
        return writer.finish()

    def _finish(self, keys: list[Any], states: list[Any]) -> Columns:
        """Seal joined rows, present them at the root, and report the keys that fail."""
        fold, root = self._fold, self._task.root
        if fold.adds and all_ints(states):
            return keys, states
        unchanged = not root or fold.is_plain
        if unchanged and Broken not in map(type, states) and fold.is_sealed(states):
            return keys, states
        states = self._sealed(keys, states)
        keys = keys[: len(states)]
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
        """Return the sealed states of as many keys as there is time for."""
        fold, task, cursor = self._fold, self._task, self._link.cursor
        # Naming each key costs too much to do always.
        names_keys = task.alone or self._stage_task.timeout is not None
        cursor.slots[BASE] += len(keys)
        cursor.slots[PHASE] = CALLING if fold.runs_user_code else IDLE
        sealed, then = [], perf_counter()
        due = then + self._seconds_left
        for cursor.slots[OFFSET], (key, state) in enumerate(zip(keys, states, strict=True), -len(keys)):
            if then > due:
                self._first_left = rank(key)
                break
            if names_keys:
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
        self._seconds_left = due - then
        cursor.slots[PHASE] = IDLE
        cursor.show_key("")
        return sealed

    def _can_store(self, states: list[Any]) -> bool:
        try:
            pickle_values(states, self._link)
        except CallError:
            return False
        return True

    def _storable(self, state: Any) -> Any:
        """Return the state, or a `Broken` if it cannot be pickled."""
        try:
            pickle_values([state], self._link)
        except CallError as error:
            return broken(error)
        return state

    def _reported(self, key: Any, state: Broken) -> Broken:
        """Report a key's failure, unless a lower shard has. Return the state that says so."""
        if not state.reported:
            self._failed += 1
            if self._failed <= _LISTED:
                cause = Cause(state.error, state.detail)
                self._failures.append(TaskFailure(0, 0, cause, key=brief_repr(key)))
        return Broken("", reported=True)
