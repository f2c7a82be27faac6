"""Pack files, snapshots and garbage collection, on a real store with no job around it."""

import fcntl
import os
import pickle
import random
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from mrtree.errors import AlreadyRunning, DamagedStore, MrtreeError
from mrtree.store import addresses, environment, garbage, jobs, limits, packs, records
from mrtree.store.database import Database, StoredBlocks
from mrtree.store.opening import open_to_read, open_to_write


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path / "job")


def block(seed, size=100_000):
    data = random.Random(seed).randbytes(size)
    return addresses.BLOCK + addresses.block_id(data), data


def run(folder, seeds, names=("a",), *, finish=True, exists=bool):
    """Do to a store what a run does: keep a block for each seed, and collect the rest."""
    with open_to_write(folder) as database, closing(packs.PackWriter(folder)) as worker:
        page = StoredBlocks(database).put(pickle.dumps(("\0".join(names), [(0, ".")], None)))
        manifest = records.write_manifest(database, [page])
        garbage.begin(database, len(names), manifest, exists)
        blocks = dict(map(block, seeds))
        for (key, data), stored in zip(blocks.items(), database.has(blocks), strict=True):
            if not stored:
                database.put_located(key, worker.append(data))
        database.commit()
        if finish:
            garbage.collect(database, manifest, list(blocks), "")


def stored(folder, seeds):
    with closing(open_to_read(folder)) as database:
        return [seed for seed in seeds if database.get(block(seed)[0]) == block(seed)[1]]


def packed(folder):
    return sum(packs.sizes(folder).values())


@pytest.mark.parametrize("durable", [True, False])
def test_a_block_reads_the_same_wherever_it_is_kept(folder, durable):
    (small, few), (large, many), (located, appended) = block(1, 10), block(2), block(3, 600_000)
    with open_to_write(folder, durable=durable) as database, closing(packs.PackWriter(folder)) as worker:
        location = worker.append(appended)
        assert packs.read(folder, location) == appended
        database.put(small, few)
        database.put(large, many)
        database.put_located(located, location, [small, large])
        assert database.has([small, large, located, b"other"]) == [True, True, True, False]
        assert database.locations([small, located, b"other"]) == [None, location, None]
        assert database.get_all([small, large, located]) == [few, many, appended]
        database.commit()
    with closing(Database(folder, readonly=True)) as database:
        assert database.get_all([small, large, located]) == [few, many, appended]
        assert database.needs([located]) == {small, large}
    assert packed(folder) == 700_000 < jobs.size(Path(folder))


def test_packs_are_synced_before_the_commit_that_names_them(folder, monkeypatch):
    with open_to_write(folder) as database:
        synced = []
        monkeypatch.setattr(
            os, "fdatasync", lambda fd: synced.append((os.fstat(fd).st_size, database.commits))
        )
        database.put(*block(1))
        database.commit()
    assert synced[0] == (100_000, 0)


def test_before_commit_can_refuse_a_commit(folder):
    def refuse():
        raise MrtreeError("changed")

    with open_to_write(folder) as database:
        database.commit()
        database.put(*block(1))
        database.before_commit = refuse
        with pytest.raises(MrtreeError, match="changed"):
            database.commit()
    assert stored(folder, [1]) == []


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda it: os.truncate(it, 10), lambda it: it.write_bytes(bytes(10**5))]
)
def test_a_damaged_pack_is_noticed_and_fresh_replaces_it(folder, damage):
    run(folder, [1])
    damage(next(Path(folder, "packs").iterdir()))
    with pytest.raises(DamagedStore, match="pack file"), open_to_write(folder) as database:
        database.get(block(1)[0])
    with open_to_write(folder, fresh=True) as database:
        assert database.has([block(1)[0]]) == [False]


def test_collection_removes_dead_packs_and_rewrites_mostly_dead_ones(folder):
    run(folder, range(10))
    run(folder, range(8))
    assert packed(folder) == 1_000_000  # not worth a copy yet
    run(folder, range(2))
    assert packed(folder) == 200_000 and stored(folder, range(10)) == [0, 1]
    run(folder, [])
    assert packed(folder) == 0


def test_gc_leaves_no_garbage_in_packs(folder):
    run(folder, range(10))
    run(folder, range(9))
    jobs.compact(Path(folder))
    assert packed(folder) == 900_000 and stored(folder, range(10)) == list(range(9))


def test_many_reruns_leave_few_packs(folder, monkeypatch):
    monkeypatch.setattr(garbage, "_MOST_SMALL_PACKS", 4)
    for count in range(1, 13):
        run(folder, range(count))
        assert len(packs.sizes(folder)) <= 5
    assert stored(folder, range(12)) == list(range(12))


def test_a_worker_that_outlives_its_pack_starts_another(folder):
    run(folder, [])
    with closing(packs.PackWriter(folder)) as worker:
        worker.append(b"never committed")
        run(folder, [])
        assert packs.read(folder, worker.append(b"later")) == b"later"


def test_a_reader_keeps_its_snapshot_and_collection_waits_for_the_next_run(folder, monkeypatch):
    monkeypatch.setattr(jobs, "_READER_WAIT", 0)
    run(folder, [1])
    with closing(open_to_read(folder)) as reader:
        run(folder, [2])
        assert reader.get_all([block(1)[0], block(2)[0]]) == [block(1)[1], None]
        with pytest.raises(AlreadyRunning, match="is being read"):
            jobs.compact(Path(folder))
    run(folder, [2])
    assert stored(folder, [1, 2]) == [2] and packed(folder) == 100_000


def test_a_reader_writes_nothing(folder):
    run(folder, [1])

    def files():
        return {
            it: it.read_bytes() for it in Path(folder).rglob("*") if it.is_file() and it.name != "lock.mdb"
        }

    before = files()
    with closing(open_to_read(folder)) as reader:
        blocks = StoredBlocks(reader)
        id = blocks.put(block(2)[1])
        reader.commit()
        assert blocks.get(id) == block(2)[1]
    assert files() == before


@pytest.mark.parametrize("finished", [True, False])
def test_narrower_runs_keep_the_wider_runs_work_and_drop_their_own(folder, finished):
    run(folder, [1, 2], "ab", finish=finished)
    for seed in 3, 4, 5:
        run(folder, [seed], "a")
    assert stored(folder, range(6)) == [1, 2, 5]
    run(folder, [5], "a", exists=lambda name: name != "b")
    assert stored(folder, range(6)) == [5]


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_one_name_left_out_of_a_long_manifest_is_found(folder, monkeypatch, shuffle):
    monkeypatch.setattr(garbage, "_NAMES_HELD", 7)
    names, asked = [str(number) for number in range(100)], []
    run(folder, [], names)
    names.remove("61")
    if shuffle:
        random.Random(0).shuffle(names)
    run(folder, [], names, exists=asked.append)
    assert asked == ["61"]


HOLD_PROCESS_IDS = """
import fcntl, sys
file = open(sys.argv[1], "r+b")
fcntl.lockf(file, fcntl.LOCK_SH, 1, 0)
fcntl.lockf(file, fcntl.LOCK_EX, 1, int(sys.argv[2]))
print(flush=True)
sys.stdin.read()
"""


def test_a_process_in_another_container_may_have_the_same_id(folder, monkeypatch):
    """LMDB marks a reader by locking the byte at its process id, which is what the child does here."""
    run(folder, [1])
    command = [sys.executable, "-c", HOLD_PROCESS_IDS, f"{folder}/lock.mdb", str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with open(f"{folder}/lock.mdb", "r+b") as file, pytest.raises(OSError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, os.getpid())
        assert stored(folder, [1]) == [1]
        monkeypatch.setattr(environment, "_PID_WAIT_SECONDS", 0)
        with pytest.raises(MrtreeError, match="another container"):
            run(folder, [2])
    run(folder, [2])
    assert stored(folder, [1, 2]) == [2]


@pytest.mark.parametrize("kind", ["nfs4", "cifs", "tmpfs"])
def test_a_network_file_system_is_refused(folder, tmp_path, monkeypatch, kind):
    minor = os.minor(tmp_path.stat().st_dev)
    (tmp_path / "mounts").write_text(f"36 25 0:{minor} / /home rw,relatime shared:1 - {kind} host:/home rw\n")
    monkeypatch.setattr(limits, "_MOUNTS", str(tmp_path / "mounts"))
    monkeypatch.setattr(os, "major", lambda device: 0)
    if kind == "tmpfs":
        run(folder, [1])
        assert stored(folder, [1]) == [1]
    else:
        with pytest.raises(MrtreeError, match=rf"(?s)network file system \({kind}\).*--state-dir"):
            run(folder, [1])
        assert not os.path.exists(folder)


UNDER_A_LIMIT = """
import os, resource, sys
from mrtree.errors import MrtreeError
from mrtree.store.opening import open_to_write

folder, kind, limit, prefix, megabytes = sys.argv[1:]
resource.setrlimit(getattr(resource, kind), (int(limit), int(limit)))
try:
    with open_to_write(folder, durable=False) as database:
        for number in range(int(megabytes)):
            database.put(prefix.encode() + number.to_bytes(16), bytes(1 << 20))
            database.commit()
    print("stored")
except MrtreeError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="macOS does not enforce ulimit -v")
@pytest.mark.parametrize(
    ("kind", "limit", "prefix", "megabytes", "said"),
    [
        ("RLIMIT_AS", 200 << 20, "C", 40, "stored"),
        ("RLIMIT_AS", 100 << 20, "C", 200, "ulimit -v"),
        ("RLIMIT_FSIZE", 2_500_000, "C", 4, "ulimit -f"),
        ("RLIMIT_FSIZE", 2_500_000, "B", 4, "ulimit -f"),
        ("RLIMIT_NOFILE", 5, "B", 1, "ulimit -n"),
    ],
)
def test_a_limit_of_the_system_is_named(folder, kind, limit, prefix, megabytes, said):
    arguments = map(str, (folder, kind, limit, prefix, megabytes))
    done = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT, *arguments], capture_output=True, text=True)
    assert said in done.stdout, done.stderr
