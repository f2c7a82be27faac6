import os
import pty
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mrtree.errors import MrtreeError
from mrtree.output import Destination, ResultRows, write_atomically

ROW = b'{"key":"a","value":1}\n'
ONE = ResultRows(lambda: iter([(["a"], [1])]))


def writer(path, rows=1, before=""):
    script = f"""
from mrtree.output import ResultRows, Destination
{before}
Destination({path!r}).write(ResultRows(lambda: iter([(["a"] * {rows}, [1] * {rows})])))
"""
    return [sys.executable, "-c", script]


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text("old")
    return path


def untouched(old):
    return old.read_text() == "old" and list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize(
    ("error", "raised"), [(KeyError, MrtreeError), (KeyboardInterrupt, KeyboardInterrupt)]
)
def test_an_error_half_way_keeps_the_old_file_and_leaves_no_litter(old, error, raised):
    def blocks():
        yield ["a"] * 50_000, [1] * 50_000
        assert old.read_text() == "old"
        raise error("half way")

    with pytest.raises(raised, match="half way"):
        Destination(str(old)).write(ResultRows(blocks))
    assert untouched(old)


@pytest.mark.parametrize("rows", [100, 100_000])
def test_running_out_of_room_keeps_the_old_file(old, rows):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    done = subprocess.run(writer(str(old), rows, limit), capture_output=True, text=True)
    assert done.stderr.endswith(f"MrtreeError: cannot write {old}: File too large\n")
    assert untouched(old)


def test_the_mode_is_kept_and_a_link_is_followed(old, tmp_path):
    old.chmod(0o640)
    (link := tmp_path / "link").symlink_to(old.name)
    write_atomically(link, [b"n", b"ew"])
    assert (link.is_symlink(), old.read_text(), stat.S_IMODE(old.stat().st_mode)) == (True, "new", 0o640)


def test_a_new_file_has_the_usual_mode_and_may_have_the_longest_name(old, tmp_path):
    write_atomically(path := tmp_path / ("n" * 255), [])
    assert path.stat().st_mode == old.stat().st_mode


def test_checking_leaves_nothing_behind(old, tmp_path):
    Destination(str(old)).check()
    Destination(str(tmp_path / "new.csv")).check()
    assert untouched(old)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent/out", "there is no folder .*absent"),
        ("", "it is a folder"),
        ("absent/", "it is a folder"),
        ("out.jsonl/out", "Not a directory"),
        ("n" * 300, "too long"),
    ],
)
def test_an_unwritable_output_is_found_by_the_check(old, name, message):
    with pytest.raises(MrtreeError, match=f"cannot write .*{message}"):
        Destination(f"{old.parent}/{name}", "csv").check()
    assert untouched(old)


@pytest.mark.skipif(os.getuid() == 0, reason="root may write anywhere")
def test_a_read_only_file_is_not_replaced(old):
    old.chmod(0o444)
    with pytest.raises(MrtreeError, match="Permission denied"):
        Destination(str(old)).write(ONE)
    assert untouched(old)


def test_a_fifo_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    Destination(str(fifo)).check()  # which would hang if it opened the pipe
    with ThreadPoolExecutor() as threads:
        read = threads.submit(fifo.read_bytes)
        Destination(str(fifo)).write(ONE)
        assert read.result() == ROW
    assert fifo.is_fifo()


@pytest.mark.parametrize("path", [None, "-", "/dev/stdout", "/dev/fd/1"])
def test_stdout_appends_where_the_shell_said_to(old, path):
    with old.open("a") as stdout:
        subprocess.run(writer(path), stdout=stdout, check=True)
    assert old.read_bytes() == b"old" + ROW


def test_a_terminal_gets_a_table():
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as screen, open(theirs, "wb") as stdout:
        subprocess.run(writer(None), stdout=stdout, check=True, env={**os.environ, "PYTHONUTF8": "1"})
        assert [screen.readline().decode().rstrip() for _ in range(3)] == [
            "key  value",
            "───  ─────",
            "a        1",
        ]


@pytest.mark.parametrize("path", [None, "/dev/stdout"])
def test_a_closed_pipe_is_left_to_the_caller(path):
    with subprocess.Popen(writer(path, 100_000), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == ROW
        process.stdout.close()
        errors = process.stderr.read()
    assert b"BrokenPipeError" in errors and b"MrtreeError" not in errors
