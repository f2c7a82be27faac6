"""A real Dask scheduler and worker processes, on 127.0.0.1 alone."""

import json
import os
import subprocess
import sys

from support.cli import wait_for

_QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
_LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


class Cluster:
    def __init__(self, folder, workers):
        self.folder, self.workers = folder, []
        folder.mkdir(exist_ok=True)
        self.scheduler = self._start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        self.address = wait_for(self._address)
        for _ in range(workers):
            self.add_worker()
        self.wait_for_workers(workers)

    def _address(self):
        try:
            return json.loads((self.folder / "scheduler.json").read_text())["address"]
        except (OSError, ValueError):
            return None

    def _start(self, what, *options, env=None):
        command = [sys.executable, "-m", f"distributed.cli.dask_{what}", *options, *_LOOPBACK]
        env = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(self.folder)} | (env or {})
        return subprocess.Popen(command, cwd=self.folder, env=env, **_QUIET)

    def add_worker(self, *options, env=None):
        self.workers.append(
            self._start("worker", self.address, "--no-nanny", "--nthreads=1", *options, env=env)
        )
        return self.workers[-1]

    def client(self):
        from distributed import Client

        return Client(self.address, set_as_default=False)

    def wait_for_workers(self, count):
        with self.client() as client:
            wait_for(lambda: len(client.nthreads()) == count)

    @property
    def options(self):
        return "--engine", "dask", "--address", self.address

    def close(self):
        for process in *self.workers, self.scheduler:
            process.kill()
            process.wait()
