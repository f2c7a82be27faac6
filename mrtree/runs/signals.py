"""Ctrl-C, SIGTERM and a hang-up all end a run the same way: as an exception, wherever the run is.

That is safe because the store only ever commits a prefix of what was written to it.
"""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mrtree.errors import Interrupted

_CLEAN_UP = 2.0  # seconds in which a second signal does not cut the saving short


class Signalled(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number
        self.message = f"Stopped by {signal.Signals(number).name}."


@contextmanager
def interruptible() -> Iterator[None]:
    last, pid = -math.inf, os.getpid()

    def interrupt(number: int, _: object) -> None:
        nonlocal last
        if os.getpid() != pid:  # a child that an inline mapper forked ends as it would without mrtree
            signal.signal(number, before[signal.Signals(number)])
            signal.raise_signal(number)
        elif time.monotonic() - last > _CLEAN_UP:
            last = time.monotonic()
            raise Signalled(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    except Signalled as stop:
        raise Interrupted(stop.message, stop.number) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
