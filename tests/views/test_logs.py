"""The plain and JSON views, from made-up events and a made-up clock."""

import io
import json
import subprocess
import sys

import orjson
from support.trees import build_tree

from mrtree.plan import events
from mrtree.views.log import JsonView, PlainView


def shown(view_class, seconds, failures=1, name="docs/\x1b[31mred\udce9.txt"):
    """What a view writes for a run of 1,000 inputs that maps steadily for so many seconds."""
    stream, now = io.StringIO(), 0
    view = view_class(stream, lambda: now)
    view(events.RunStarted("words-4f2a", ("words",), 2))
    view(events.Listed(1000, 3))
    view(events.Notice("This replaces an unfinished run."))
    view(events.StageStarted(0, "words", build_tree(1000, str, 1000, 40), "input", 1000, 5 << 20))
    for _ in range(failures):
        view(events.Failed(0, "/", events.Failure("/", name, 7, "KeyError: 'date' (job.py:14)")))
    for now in range(seconds):
        view(events.Working(0, {}, {"/": 1000 * now / seconds}))
    view(events.Counted({"tokens": 1500}))
    view(events.ShardChanged(0, "/", "failed", 1000, failures=failures, seconds=seconds))
    view(events.RunEnded("words-4f2a", "incomplete", 1000, 0, failures, 0, None, 1, seconds))
    return stream.getvalue()


def test_a_plain_log_reads_as_a_few_whole_lines():
    assert shown(PlainView, 25).splitlines() == [
        "This replaces an unfinished run.",
        "words-4f2a: 1,000 inputs, 5.0 MB, 1 shard, 2 workers",
        r"  failed: docs/\x1b[31mred\xe9.txt:7: KeyError: 'date' (job.py:14)",
        "    10s  40%  400 of 1,000 inputs, 40/s, 15s left, 1 failed",
        "    20s  80%  800 of 1,000 inputs, 40/s, 5s left, 1 failed",
        "words-4f2a incomplete: 1,000 inputs (1 failed, 3 hidden skipped), 25s",
        "tokens 1,500",
    ]


def test_an_hour_with_a_thousand_failures_is_still_a_short_log():
    assert len(shown(PlainView, 3600, failures=1000).splitlines()) < 30


def test_json_events_have_the_documented_fields_and_suit_a_strict_parser():
    records = [orjson.loads(line) for line in shown(JsonView, 3).splitlines()]
    assert {record["event"]: " ".join(list(record)[2:]) for record in records} == {
        "started": "id stages workers",
        "listed": "inputs hidden",
        "notice": "text",
        "stage": "stage name unit total bytes levels",
        "failure": "shard input line error key traceback",
        "progress": "stage done total reused failures rate seconds_left counters",
        "shard": "path state reused seconds",
        "ended": "id state inputs reused failed tolerated rows depth seconds held_up_by counters",
    }
    assert records[4]["input"] == "docs/\x1b[31mred\\xe9.txt"


def test_json_holds_no_raw_control_character():
    log = shown(JsonView, 1, name="a\x9b\u2028b")
    assert log.isascii()
    assert json.loads(log.splitlines()[4])["input"] == "a\x9b\u2028b"


def test_neither_view_imports_rich():
    script = "import sys, mrtree.views.log; sys.exit('rich' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def told(view_class, *timed_events):
    stream, now = io.StringIO(), 0
    view = view_class(stream, lambda: now)
    for now, event in timed_events:  # noqa: B007
        view(event)
    return stream.getvalue().splitlines()


def model_run():
    failure = events.Failure("/", "a.txt", None, "refused")
    return [
        (0, events.RunStarted("extract-4f2a", ("extract",), 2)),
        (1, events.Failed(0, "/", failure)),
        (2, events.Counted({"tokens": 1500, "nanodollars": 4_200_000})),
        (10, events.ListingProgress(9000, 40, 30, ("b.txt",))),
        (
            11,
            events.RunEnded(
                "extract-4f2a", "interrupted", 9000, 30, 1, 0, None, 0, 11, None, 40, {"empty line": 3}
            ),
        ),
    ]


def test_a_plain_log_shows_listing_money_and_tallies():
    assert told(PlainView, *model_run())[1:] == [
        "    10s       9,000 inputs found, 40 done, 30 reused, 1 failed, tokens 1,500, cost $0.0042",
        "extract-4f2a interrupted: 40 of 9,000 inputs (30 reused, 1 failed), 11s",
        "tokens 1,500, cost $0.0042",
        "3 empty lines left out",
    ]


def test_json_shows_listing_money_and_tallies():
    *_, listing, ended = map(json.loads, told(JsonView, *model_run()))
    assert (listing["event"], listing["inputs"], listing["done"], listing["failures"]) == (
        "listing",
        9000,
        40,
        1,
    )
    assert ended["counters"] == {"tokens": 1500, "dollars": 0.0042} and ended["tallies"] == {"empty line": 3}


def test_a_second_run_in_one_view_starts_from_nothing():
    again = [(100 + seconds, event) for seconds, event in model_run()]
    lines = told(PlainView, *model_run(), *again)
    assert lines[:5] == lines[5:]
