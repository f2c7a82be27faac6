"""What is particular to a cluster."""

import os
import socket
import time

import psutil
import pytest
from support.calls import NOTE_CALL
from support.cli import SAMPLES, wait_for
from support.cluster import Cluster
from support.stores import check_store

import mrtree

GATED = """
import os, psutil, time
from mrtree import Job, reducers

def mapper(value):
    note_call(f"{value} {psutil.Process().parent().ppid()}")
    while int(value) % 10 == 9 and os.path.exists("gate"):
        time.sleep(0.01)
    return [(int(value) % 3, value)]

job = Job(mapper, reducers.collect, each="value")
"""
ANSWER = [(key, list(map(str, range(key, 40, 3)))) for key in range(3)]


@pytest.fixture
def own(tmp_path):
    started = Cluster(tmp_path / "cluster", workers=1)
    yield started
    started.close()


def start_gated(mr, cluster):
    mr.write("job.py", NOTE_CALL + GATED)
    mr.write("values", "\n".join(map(str, range(40))))
    mr.write("gate"), mr.write("calls")
    return mr.start("run", "job.py", "-m", "values", "--name", "job", "--leaf-size", 4, *cluster.options)


def at_the_gate(mr):
    """The Dask workers that have come to it."""
    calls = [line.split() for line in (mr.folder / "calls").read_text().splitlines()]
    return {int(pid) for value, pid in calls if value.endswith("9")}


def test_workers_join_and_die_and_no_input_is_blamed(mr, own):
    process = start_gated(mr, own)
    wait_for(lambda: at_the_gate(mr))
    first, second = own.workers[0], own.add_worker()
    wait_for(lambda: at_the_gate(mr) == {first.pid, second.pid})
    first.kill()
    (mr.folder / "gate").unlink()
    assert process.wait() == 0
    assert mr.pairs("result", "job") == ANSWER
    status = mr.status("job")
    assert status["failures"] == [] and status["workers"] == 2


def test_without_its_scheduler_a_job_stops_and_resumes_on_another_engine(mr, own):
    process = start_gated(mr, own)
    wait_for(lambda: at_the_gate(mr))
    own.scheduler.kill()
    _, said = process.communicate()
    assert process.returncode == 1 and "lost the Dask scheduler" in said and "Traceback" not in said
    check_store(mr.state / "job")
    (mr.folder / "gate").unlink()
    assert mr.pairs("resume", "job", "--engine", "local") == ANSWER


def test_an_unfit_worker_is_named_before_any_work(mr, own):
    mr.write("job.py", NOTE_CALL + GATED)
    mr.write("a"), mr.write("values", "1")
    with own.client() as client:
        [address] = client.nthreads()
        client.run(
            lambda: setattr(
                os.path, "exists", lambda path, real=os.path.exists: path[-2:] != "/a" and real(path)
            )
        )
        said = mr("run", "wordcount", "a", *own.options, code=1).stderr
        assert f"{address} cannot see {mr.folder}/a" in said
        client.run(lambda: setattr(__import__("mrtree"), "__version__", "0.0.1"))
        said = mr("run", "job.py", "-m", "values", *own.options, code=1).stderr
        assert f"{address} has mrtree 0.0.1" in said and not (mr.folder / "calls").exists()


@pytest.mark.slow
def test_an_address_that_does_not_answer(mr):
    mr.write("a")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        said = mr("run", "wordcount", "a", "--engine", "dask", "--address", address, code=1).stderr
    assert said.startswith(f"cannot reach a Dask scheduler at {address}") and said.count("\n") == 1


def test_with_no_address_a_cluster_starts_on_loopback(mr):
    mr.write(
        "job.py",
        """
        import psutil
        from mrtree import Job, reducers

        def listening(file):
            return [(it.laddr.ip, 1) for it in psutil.Process().parents()[1].net_connections()]

        job = Job(listening, reducers.max)
        """,
    )
    done = mr("run", "job.py", "job.py", "--engine", "dask", "-q")
    assert (done.stdout, done.stderr) == ('{"key":"127.0.0.1","value":1}\n', "")


@pytest.mark.xdist_group("cluster")
def test_the_library_takes_a_client_and_merges_read_nothing_from_the_store(cluster, monkeypatch):
    from mrtree.runs.coordinator import Coordinator
    from mrtree.store.addresses import BLOCK
    from mrtree.worker.messages import Ask, Mapped

    asked, stored, take = set(), set(), Coordinator._take

    def watched(self, worker, message, now):
        asked.update(message.question.addresses if isinstance(message, Ask) else ())
        runs = message.checkpoint.runs if isinstance(message, Mapped) else [getattr(message, "run", ())]
        stored.update(BLOCK + ref.id for run in runs for ref in run)
        take(self, worker, message, now)

    def words(file):
        time.sleep(0.002)
        dask_worker = psutil.Process().parent().ppid()  # the fork server stands between
        return [(word, dask_worker) for word in file.text.split()]

    monkeypatch.setattr(Coordinator, "_take", watched)
    job = mrtree.Job(words, mrtree.reducers.distinct)
    with cluster.client() as client:
        result = mrtree.run(job, SAMPLES / "docs", client=client, leaf_size=2)
        assert client.submit(abs, -1).result() == 1
    assert result["the"] == {worker.pid for worker in cluster.workers}
    assert stored and not asked & stored


@pytest.mark.xdist_group("cluster")
def test_a_pool_on_a_cluster(cluster, tmp_path, capsys):
    def setup(table):
        return table, open(tmp_path / "log", "a")

    def work(number, made):
        made[1].write("."), print("on", number)
        return made[0][number] if number != 2 else os._exit(3)

    with cluster.client() as client, mrtree.Pool(client=client) as pool:
        assert pool.map(work, range(4), shared=lambda: "abcd", setup=setup, tolerate=1) == [*"ab", None, "d"]
        assert pool.mapreduce("aba", lambda key: {key: 1}, mrtree.reducers.sum) == {"a": 2, "b": 1}
        assert pool.map(work, [3], shared=lambda: "wxyz", setup=setup) == ["z"]
    assert "on 3" in capsys.readouterr().out and (tmp_path / "log").read_text()
