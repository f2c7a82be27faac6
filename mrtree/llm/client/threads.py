"""The requests of one call, side by side: a single group can fill the job's whole call window."""

import contextvars
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from mrtree.errors import CallError

T = TypeVar("T")
R = TypeVar("R")

_MOST_FAILURES = 25  # past this many, something is wrong with all of them


class Threads:
    """All the calls in a process share `size` threads, which bounds the batches in memory."""

    def __init__(self, size: int) -> None:
        self._free = threading.Semaphore(size)
        self._local = threading.local()

    def map(self, function: Callable[[T], R], arguments: Iterable[T]) -> list[R]:
        """Results in order. A `CallError` waits for the rest, which a resume then finds done."""
        if getattr(self._local, "inside", False):  # waiting here for a thread could wait for ever
            return list(map(function, arguments))
        results: dict[int, R] = {}
        errors: dict[int, BaseException] = {}
        stop, ended = threading.Event(), threading.Semaphore(0)

        def run(number: int, argument: T) -> None:
            self._local.inside = True
            try:
                results[number] = function(argument)
            except BaseException as error:
                errors[number] = error
                if not isinstance(error, CallError) or len(errors) >= _MOST_FAILURES:
                    stop.set()
            finally:
                self._free.release()
                ended.release()

        started = 0
        try:
            for argument in arguments:
                self._free.acquire()
                if stop.is_set():
                    self._free.release()
                    break
                work = contextvars.copy_context().run, run, started, argument
                threading.Thread(target=work[0], args=work[1:], daemon=True).start()
                started += 1
        except Exception as error:
            errors[started] = error
        for _ in range(started):
            ended.acquire()
        if errors:
            raise errors[min(errors, key=lambda number: (isinstance(errors[number], CallError), number))]
        return [results[number] for number in range(started)]
