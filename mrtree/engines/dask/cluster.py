"""The Dask client, and the checks that a Dask worker must pass before it gets work."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

from mrtree import __version__
from mrtree.engines.cores import usable_cores
from mrtree.errors import MrtreeError
from mrtree.options import Options
from mrtree.text import printable

_CONNECT_TIMEOUT = 5  # seconds for a scheduler to answer
_LOOPBACK = "127.0.0.1"


class Cluster:
    """A connection to a Dask cluster, or a cluster of our own. A `client` that is given stays open."""

    def __init__(self, options: Options, client: Any = None) -> None:
        self._own = ExitStack()
        self.client = client or self._connect(options)
        self._address = self.client.scheduler.address

    def _connect(self, options: Options) -> Any:
        try:
            from distributed import Client, LocalCluster
        except ImportError:
            raise MrtreeError("--engine dask needs the dask extra: pip install 'mrtree[dask]'") from None
        # Its log would tear the live tree. What matters to a run reaches it as an error.
        for name in "distributed", "distributed.client", "tornado":
            logging.getLogger(name).setLevel(logging.CRITICAL + 1)
        target: Any = options.address
        if not target:
            # The Dask workers only supervise, so they can be threads of this process, and end with it.
            target = self._own.enter_context(
                LocalCluster(
                    n_workers=options.workers or usable_cores(),
                    threads_per_worker=1,
                    processes=False,
                    protocol="tcp://",
                    host=_LOOPBACK,
                    dashboard_address=f"{_LOOPBACK}:0",
                    scheduler_kwargs={"dashboard": False},
                    memory_limit=0,
                    silence_logs=logging.CRITICAL + 1,
                )
            )
        try:
            client = _within(
                _CONNECT_TIMEOUT + 1, lambda: Client(target, timeout=_CONNECT_TIMEOUT, set_as_default=False)
            )
        except Exception as error:
            self.close()
            why = str(error.__cause__ or error).rpartition(">: ")[2] or f"no answer in {_CONNECT_TIMEOUT}s"
            raise MrtreeError(printable(f"cannot reach a Dask scheduler at {target}: {why}")) from None
        self._own.callback(client.close, timeout=1)
        return client

    def check(self) -> None:
        if self.client.status != "running":
            raise self._lost()

    def _lost(self) -> MrtreeError:
        return MrtreeError(f"lost the Dask scheduler at {self._address}")

    def fit_workers(self, known: Collection[str], required_paths: Sequence[str]) -> dict[str, int]:
        """Return the number of threads of each new Dask worker. Raises if one could not do the job."""

        def look(paths: Sequence[str]) -> tuple[Any, ...]:  # nested, so it is sent whole, and needs no mrtree
            import importlib.util
            import os
            import sys

            version = importlib.util.find_spec("mrtree") and importlib.import_module("mrtree").__version__
            return tuple(sys.version_info[:2]), version, [path for path in paths if not os.path.exists(path)]

        try:
            new = {
                address: threads
                for address, threads in self.client.nthreads().items()
                if address not in known
            }
            answers = (
                self.client.run(look, required_paths, workers=list(new), on_error="return") if new else {}
            )
            pythons = self._pythons() if any(isinstance(it, Exception) for it in answers.values()) else {}
        except Exception:
            raise self._lost() from None
        for address, answer in answers.items():
            if isinstance(answer, OSError):  # it has just left
                del new[address]
            elif trouble := _trouble(answer, pythons.get(address)):
                raise MrtreeError(printable(f"the Dask worker {address} {trouble}"))
        return new

    def _pythons(self) -> dict[str, tuple[int, ...]]:
        """Return each worker's Python version from Dask, since a function of ours may not load in another."""
        workers = self.client.get_versions()["workers"].items()
        return {at: tuple(map(int, it["packages"]["python"].split(".")[:2])) for at, it in workers}

    def call_all(self, function: Callable[..., Any], tokens: dict[str, str], seconds: float) -> None:
        """Call `function(tokens)` on each Dask worker in `tokens`, for as many as answer in `seconds`."""
        if self.client.status == "running":
            with suppress(Exception):
                _within(
                    seconds,
                    lambda: self.client.run(function, tokens, workers=list(tokens), on_error="ignore"),
                )

    def close(self) -> None:
        with suppress(Exception):
            self._own.close()


def _within(seconds: float, call: Callable[[], Any]) -> Any:
    """Return `call()`, or raise after `seconds`. Dask's own time-out does not cover a silent port."""
    outcome: Future[Any] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome.result(seconds)


def _trouble(answer: Any, python: tuple[int, ...] | None) -> str | None:
    failed = isinstance(answer, Exception)
    python, version, missing = (python, None, ()) if failed else answer
    if python and tuple(python) != sys.version_info[:2]:
        return "has Python {}.{}, and this is {}.{}".format(*python, *sys.version_info[:2])
    if failed:
        return f"cannot be checked: {answer!r}"
    if version != __version__:
        return f"has {f'mrtree {version}' if version else 'no mrtree'}, and this is mrtree {__version__}"
    if missing:
        return f"cannot see {missing[0]}. Workers need the job's files under the same paths"
    return None
