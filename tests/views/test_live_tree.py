"""The live tree, from made-up events: what a frame says, and that it fits."""

import io
import os
import pty
import sys
import termios
from textwrap import dedent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from support.trees import build_tree

from mrtree.plan.events import (
    Counted,
    Failed,
    Failure,
    Listed,
    ListingProgress,
    RunEnded,
    RunStarted,
    ShardChanged,
    StageStarted,
    Working,
)
from mrtree.views import open_view
from mrtree.views.frame import final_frame, live_frame
from mrtree.views.lines import encoded, plain
from mrtree.views.progress import RunProgress


def started(items, leaf_size=40, fan_in=40, stages=("words",)):
    root = build_tree(items, str, leaf_size, fan_in)
    progress = RunProgress(began=0)
    progress.apply(RunStarted("words-4f2a", stages, 3), 0)
    progress.apply(Listed(items, 0), 0)
    progress.apply(StageStarted(0, stages[0], root, "input", items, items * 1000), 0)
    progress.apply(Working(0, {}, {}), 0)
    return progress, root


def finish(progress, shard, reused=False):
    for child in shard.children:
        finish(progress, child, reused)
    done = 1 if shard.children else shard.items
    progress.apply(ShardChanged(0, shard.path, "done", done, done * reused, seconds=0 if reused else 0.5), 0)


def halfway(items=40_000, name="docs/q3/scan.pdf", **shape):
    """Half of the leaves are done, one has failed, and three are running."""
    progress, root = started(items, **shape)
    leaves = root.leaves()
    middle = len(leaves) // 2
    broken, running = leaves[middle // 2], leaves[middle : middle + 3]
    progress.apply(Failed(0, broken.path, Failure(broken.path, name, None, "killed by SIGSEGV (3 tries)")), 5)
    for shard in reversed(list(root.walk())):
        if shard.stop <= leaves[middle].start:
            state = "failed" if shard.start <= broken.start < shard.stop else "done"
            done = 1 if shard.children else shard.items
            progress.apply(ShardChanged(0, shard.path, state, done, 0, int(shard is broken), 0.5), 5)
    for leaf in running:
        progress.apply(ShardChanged(0, leaf.path, "mapping", 0), 9)
    calls = {leaf.path: f"{name[:-8]}{leaf.start}.txt" for leaf in running}
    progress.apply(
        Working(0, calls, {leaf.path: leaf.items // (2 + n) for n, leaf in enumerate(running)}), 10
    )
    return progress


def text(frame):
    return "".join(plain(line) + "\n" for line in frame)


def test_a_frame_opens_running_and_failed_shards_and_folds_the_rest():
    assert text(live_frame(halfway(), 10, 79, 23)) == dedent("""\
        words-4f2a                                                      3 workers · 10s
        ━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━━─────────────────────────────────────  50%
        20,040 of 40,000 inputs · 2,004/s · 9s left · 1 failed
        leaves ━━━━╸─────   570/1,141   level 2 ━━━━╸───── 16/34   root ────────── 0/1

        ⠋ /                 ━━━━━━━━──────── 20,040/40,000  1 failed
        ├─ ✓ /0…6           ━━━━━━━━━━━━━━━━  8,929/8,929   7 done
        ├─ ✗ /7             ━━━━━━━━━━━━━━━━  1,252/1,252   1 failed
        │  ├─ ✓ /7/0…30     ━━━━━━━━━━━━━━━━  1,108/1,108   31 done
        │  ├─ ✗ /7/31       ━━━━━━━━━━━━━━━━     30/30      1 failed
        │  └─ ✓ /7/32…34    ━━━━━━━━━━━━━━━━    114/114     3 done
        ├─ ✓ /8…15          ━━━━━━━━━━━━━━━━  9,315/9,315   8 done
        ├─ ⠋ /16            ━━━━━━━─────────    544/1,205
        │  ├─ ✓ /16/0…14    ━━━━━━━━━━━━━━━━    502/502     15 done
        │  ├─ ⠋ /16/15      ━━━━━━━╸────────     19/39      docs/q3/19998.txt
        │  ├─ ⠋ /16/16      ━━━━━───────────     13/39      docs/q3/20037.txt
        │  ├─ ⠋ /16/17      ━━━━────────────     10/40      docs/q3/20076.txt
        │  └─ ○ /16/18…34   ────────────────      0/585     17 waiting
        └─ ○ /17…33         ────────────────      0/19,299  17 waiting

        ✗ /7/31  docs/q3/scan.pdf  killed by SIGSEGV (3 tries)
        """)


def test_a_small_terminal_keeps_the_numbers_and_the_latest_failure():
    assert text(live_frame(halfway(), 10, 49, 11)) == dedent("""\
        words-4f2a                        3 workers · 10s
        ━━━━━━━━━━━━━━━━━━━━━━──────────────────────  50%
        20,040/40,000 · 2,004/s · 9s left · 1 failed
        leaves   570/1,141   level 2 16/34   root 0/1

        ⠋ /                  20,040/40,000  1 failed
        ├─ ✗ /0…15           19,496/19,496  1 failed · 1…
        ├─ ⠋ /16                544/1,205
        └─ ○ /17…33               0/19,299  17 waiting

        ✗ /7/31  docs/q3/scan.pdf  killed by SIGSEGV (3 …
        """)


def test_the_final_frame_is_a_line_a_stage_and_the_summary():
    progress, root = started(40_000)
    finish(progress, root)
    progress.apply(Counted({"tokens": 12_000}), 0)
    end = RunEnded("words-4f2a", "complete", 40_000, 300, 0, 2, 51_200, 3, 12.0, "big.txt took 9s of 12s.")
    assert text(final_frame(progress, end, 79)) == dedent("""\
        ✓ words ━━━━━━━━━━━━━━━━ 40,000 inputs · 1,141 / 34 / 1 shards
        words-4f2a complete: 40,000 inputs (300 reused), 51,200 rows, depth 3, 12s
        tokens 12,000
        2 failures tolerated. List them: mrtree status words-4f2a
        big.txt took 9s of 12s.
        """)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    items=st.integers(0, 600),
    leaf_size=st.sampled_from([1, 7, 1000]),
    fan_in=st.sampled_from([2, 40, 1000]),
    name=st.text("a/日本語🙂\u0301\x1b\n\udce9", max_size=150),
    width=st.integers(0, 200),
    height=st.integers(0, 70),
)
def test_any_frame_fits_any_terminal_and_holds_no_control_character(
    items, leaf_size, fan_in, name, width, height
):
    progress = halfway(items, name, leaf_size=leaf_size, fan_in=fan_in, stages=(name, "next"))
    progress.apply(Counted({name: 1}), 10)
    lines = [plain(line) for line in live_frame(progress, 10, width, height, least=30)]
    assert len(lines) <= height
    assert all(cell_len(line) <= width and line.isprintable() for line in lines)


def steps(function):
    """How many lines of Python `function` runs: a cost that no load on the machine changes."""
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


def test_an_event_and_a_frame_cost_the_same_with_60_000_shards_as_with_600():
    def cost(items):
        progress = halfway(items, leaf_size=1, fan_in=items)
        event = ShardChanged(0, f"/{items - 1}", "done", 1)
        return steps(lambda: (progress.apply(event, 10), live_frame(progress, 10, 100, 30)))

    assert cost(60_000) < cost(600) * 1.5


def test_reused_work_counts_as_done_but_not_towards_the_rate():
    progress, root = started(1000, leaf_size=1, fan_in=1000)
    for index, leaf in enumerate(root.children[:900]):
        finish(progress, leaf, reused=index >= 20)
    progress.apply(Working(0, {}, {}), 10)
    assert "900 of 1,000 inputs · 2.0/s · 50s left · 880 reused" in text(live_frame(progress, 10, 80, 24))


def test_one_event_for_a_stored_subtree_finishes_all_of_it():
    progress, root = started(5000)
    progress.apply(ShardChanged(0, "/0", "done", 1, reused=1), 0)
    stage, first = progress.stage, root.children[0]
    assert (stage.root.done, stage.root.reused) == (first.items, first.items)
    assert stage.ended == {1: len(first.children), 2: 1}


def test_items_passed_by_a_running_task_are_not_counted_again_when_it_reports():
    progress, _ = started(30)
    progress.apply(Working(0, {}, {"/": 12}), 1)
    progress.apply(ShardChanged(0, "/", "mapping", 10), 1)
    assert progress.stage.root.done == 12


def test_a_slow_job_has_a_rate_and_a_time_left():
    progress, _ = started(40)
    for minute in range(1, 5):
        progress.apply(ShardChanged(0, "/", "mapping", minute), minute * 60)
        for tick in range(300):
            progress.apply(Working(0, {}, {}), minute * 60 + tick / 5)
    assert "4 of 40 inputs · 48/h · 45m00s left" in text(live_frame(progress, 300, 80, 24))


def test_the_title_shows_the_stages_or_else_which_one_this_is():
    progress, root = started(10, stages=("extract", "group", "write"))
    progress.apply(StageStarted(1, "group", root, "key", 500, 0), 0)
    assert "✓ extract → ⠋ group → write" in text(live_frame(progress, 0, 80, 24))
    assert "stage 2 of 3 ⠋ group" in text(live_frame(progress, 0, 50, 24))


@pytest.fixture
def terminal(monkeypatch):
    """A real terminal's stream, and a function that takes what was written to it."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 80))
    with open(device, "w", encoding="utf-8") as stream:

        def taken():
            print("\0", end="", file=stream, flush=True)
            data = b""
            while not data.endswith(b"\0"):
                data += os.read(screen, 65536)
            return data[:-1].decode()

        yield stream, taken
    os.close(screen)


def test_colour_needs_a_terminal_and_yields_to_no_color(terminal, monkeypatch):
    line = [("✓", "green")]
    assert encoded(line, terminal[0]) == "\x1b[32m✓\x1b[m"
    assert encoded(line, io.TextIOWrapper(io.BytesIO(), "utf-8")) == "✓"
    monkeypatch.setenv("NO_COLOR", "1")
    assert encoded(line, terminal[0]) == "✓"


def test_a_terminal_without_utf_8_gets_the_same_frame_in_its_own_characters():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    frame = live_frame(halfway(), 10, 79, 23)
    lines = [encoded(line, stream) for line in frame]
    assert [len(line) for line in lines] == [len(plain(line)) for line in frame]
    assert all(line.isascii() and "?" not in line for line in lines)
    assert encoded([("é日.txt", "")], stream) == "??.txt"


def test_every_frame_leaves_the_cursor_visible_and_an_error_takes_the_frame_away(terminal):
    stream, taken = terminal
    with pytest.raises(KeyError), open_view("tree", stream) as view:
        view(RunStarted("words-4f2a", ("words",), 3))
        frame = taken()
        raise KeyError
    assert "words-4f2a" in frame
    assert frame.rindex("\x1b[?25h") > frame.rindex("\x1b[?25l")
    erased = taken()
    assert f"\x1b[{frame.count(chr(10))}A" in erased and "\x1b[J" in erased and "\n" not in erased


def test_after_the_terminal_is_narrowed_the_wrapped_lines_are_drawn_over_too(terminal):
    stream, taken = terminal
    with open_view("tree", stream) as view:
        view(RunStarted("words-4f2a", ("words",), 3))
        assert taken().count("\n") == 2
        termios.tcsetwinsize(stream.fileno(), (24, 30))
        view(Listed(5, 0))
        assert "\x1b[4A" in taken()  # the title, 79 cells wide, now takes three rows


def test_before_the_tree_is_known_a_frame_shows_what_is_found_and_done():
    progress = RunProgress(began=0)
    progress.apply(RunStarted("words-4f2a", ("words",), 2), 0)
    progress.apply(Failed(0, "/3", Failure("/3", "docs/a.txt", 7, "KeyError: 'date'")), 1)
    progress.apply(ListingProgress(400_000, 12_000, 500, ("docs/b.txt", "docs/c.txt")), 2)
    assert text(live_frame(progress, 2, 79, 23)) == dedent("""\
        words-4f2a                                                       2 workers · 2s
        listing… · 400,000 inputs found · 12,000 done · 500 reused · 1 failed
        ⠋ docs/b.txt
        ⠋ docs/c.txt

        ✗ /3  docs/a.txt:7  KeyError: 'date'
        """)


def test_in_a_notebook_the_tree_is_one_output_that_is_updated(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    code = "from mrtree import *; mapreduce(range(9), lambda n: [(1, n)], reducers.sum, progress='tree');"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}})
    client.create_kernel_manager().ip = "127.0.0.1"
    client.execute(cleanup_kc=True)
    (output,) = notebook.cells[0].outputs
    assert " complete: 9 inputs" in output.data["text/plain"] and "\x1b" not in output.data["text/plain"]
    assert output.data["text/html"].startswith("<pre")
