"""Jobs that give records, from the mapper to the output."""

import gzip
import json
import pickle
from collections import OrderedDict, namedtuple
from contextlib import closing
from dataclasses import dataclass

import pytest
from support.cli import SAMPLES, wait_for
from support.cluster import Cluster

import mrtree
from mrtree import Job, reducers
from mrtree.errors import CallError, UsageError
from mrtree.worker.records import as_pairs

ROWS = [{"a": 1, "b": "x"}, {"a": 2, "b": None}]
CORPUS = [
    json.loads(line)
    for path in sorted(SAMPLES.glob("corpus/*/*"))
    for line in (gzip.open if path.suffix == ".gz" else open)(path, "rb").read().splitlines()
]


def given(result):
    return [record for _, record in as_pairs(lambda argument: result)(None) or ()]


@dataclass
class Row:
    a: int
    b: str | None


def test_every_form_of_record_gives_the_same_dicts():
    pa, pd, pl = map(pytest.importorskip, ("pyarrow", "pandas", "polars"))
    frame, named = pd.DataFrame(ROWS), namedtuple("named", "a b")

    def refilled():
        row = {}
        for it in ROWS:
            row.update(it)
            yield row

    tables = [
        pa.Table.from_pylist(ROWS),
        pa.RecordBatch.from_pylist(ROWS),
        pl.DataFrame(ROWS),
        pl.LazyFrame(ROWS),
    ]
    tables += [frame, frame.set_index("a"), frame.set_index("a", drop=False), frame.set_axis([7, 7])]
    others = [ROWS, refilled(), [OrderedDict(ROWS[0]), None, Row(2, None)], [named(**it) for it in ROWS]]
    for result in [*tables, *others, iter([frame[:1], frame[1:]])]:
        assert given(result) == ROWS
    for one in ROWS[0], Row(1, "x"), named(1, "x"), frame.iloc[0]:
        assert given(one) == ROWS[:1]
    assert given(None) == []
    with pytest.raises(CallError, match="two columns named 'a'"):
        given(frame.set_axis(["a", "a"], axis=1))


@pytest.mark.parametrize("result", ["text", 5, [("key", 1)], [[{"a": 1}]]])
def test_what_is_not_a_record_fails_its_call(result):
    with pytest.raises(CallError, match='with emits="records", a mapper gives a dict'):
        given(result)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Job(len, emits="rows"), "emits must be"),
        (lambda: Job(len, reducers.sum, emits="records"), "takes no reducer"),
        (lambda: Job(len, emits="records").then(Job(len, header=False)), "the records before it.*no header"),
    ],
)
def test_fields_that_do_not_fit_are_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_a_job_pickles_only_the_new_fields_that_it_sets():
    assert b"emits" not in pickle.dumps(Job(len))
    job = Job(len, emits="records", header=False, skip=0)
    assert pickle.loads(pickle.dumps(job)) == job


@pytest.mark.parametrize("engine", ["local", "inline"])
def test_records_may_stand_anywhere_in_a_chain(save, engine):
    pytest.importorskip("pandas")

    async def doubled(record):
        yield {"n": record["n"] * 2}

    path = save("in.jsonl", "".join(f'{{"n": {n}}}\n' for n in range(500, 0, -1)))
    records = Job(lambda it: it if it["n"] % 5 else None, each="record", emits="records")
    records = records.then(Job(doubled, emits="records"))
    expected = [2 * n for n in range(500, 0, -1) if n % 5]
    assert mrtree.run(records, path, engine=engine).to_pandas().to_dict("list") == {"n": expected}
    sums = records.then(Job(lambda it: [(it["n"] % 3, it["n"])], reducers.sum))
    result = mrtree.run(
        sums.then(Job(lambda key, n: {"rest": key, "sum": n}, emits="records")), path, engine=engine
    )
    wanted = [{"rest": rest, "sum": sum(n for n in expected if n % 3 == rest)} for rest in range(3)]
    assert list(result.values()) == result.to_arrow().to_pylist() == wanted


BIG = """
from mrtree import Job
many = lambda line: ({"n": n, "text": f"{line} {n * n} " * 20} for n in range(1000))
job = Job(many, each="line", emits="records")
"""


@pytest.mark.slow
def test_every_engine_writes_the_same_files(mr):
    def files(name):
        return [path.read_bytes() for path in sorted(mr.folder.glob(f"{name}/*"))]

    pytest.importorskip("distributed")
    mr.write("job.py", BIG)
    for number in range(4):
        mr.write(f"in/{number}.txt", "".join(f"line {number} {n}\n" for n in range(2)))
    run, sized = ("run", "job.py", "in", "--name", "job", "--fresh"), ("--shard-size", "1M")
    with closing(Cluster(mr.folder / "cluster", 2)) as cluster:
        on_dask = "--engine", "dask", "--address", cluster.address
        mr(*run, "--map-output", "each/{rel.}.csv.gz", *on_dask)
        mr(*run, "-o", "dask/{shard}.csv.gz", *sized, *on_dask)
    mr(*run, "-o", "local/{shard}.csv.gz", *sized, "-j", "2")
    mr("result", "job", "-o", "stored/{shard}.csv.gz", *sized)
    assert files("dask") == files("local") == files("stored") and len(files("local")) == 3
    shards, each = (
        [gzip.decompress(it).partition(b"\n")[2] for it in files(name)] for name in ("local", "each")
    )
    assert b"".join(shards) == b"".join(each) and b"".join(each).count(b"\n") == 8000


def test_shards_in_the_input_folder_are_not_inputs_and_replace_none(mr):
    mr.write("job.py", "from mrtree import Job\njob = Job(dict, each='record', emits='records')")
    mr.write("in/a.jsonl", '{"n":1}\n{"n":2}\n')
    run = "run", "job.py", "in", "-o", "in/{shard}.jsonl", "--engine", "inline"
    mr(*run, "--shard-size", "8")
    mr(*run, "--fresh")
    assert sorted(it.name for it in mr.folder.glob("in/*")) == ["00000.jsonl", "a.jsonl"]
    assert (mr.folder / "in/00000.jsonl").read_text() == '{"n":1}\n{"n":2}\n'
    data = mr.write("in/00001.jsonl", '{"n":3}\n')
    assert "00001.jsonl" in mr(*run, code=2).stderr
    assert data.exists()


def test_stream_prints_in_order_before_the_job_ends_and_skips_a_failure(mr):
    job = """
    import os, time
    from mrtree import Job

    def slow(value):
        time.sleep(0.02)
        while value == "4" and not os.path.exists("go"):
            time.sleep(0.01)
        return {"n": 6 // (int(value) - 2)}

    job = Job(slow, each="value", emits="records")
    """
    mr.write("job.py", job)
    with (mr.folder / "out").open("w") as out:
        process = mr.start("run", "job.py", *"12345", "--stream", "-j", "2", stdout=out)
    wait_for(lambda: (mr.folder / "out").read_text() == '{"n":-6}\n{"n":6}\n')
    mr.write("go")
    assert process.wait() == 3
    assert (mr.folder / "out").read_text() == '{"n":-6}\n{"n":6}\n{"n":3}\n{"n":2}\n'
    assert mr("run", "job.py", *"12345", "--stream", code=3).stdout == (mr.folder / "out").read_text()
    assert "JSON Lines" in mr("run", "job.py", "1", "--stream", "--format", "csv", code=2).stderr
    assert "--stream" in mr("run", "wordcount", "job.py", "--stream", code=2).stderr


def test_the_sample_that_cleans_a_corpus_keeps_the_first_of_each_text(mr):
    pq = pytest.importorskip("pyarrow.parquet")
    mr("run", SAMPLES / "jobs/clean_corpus.py", SAMPLES / "corpus", "-o", "clean/{shard}.parquet")
    first = {}
    for doc in CORPUS:
        if len(words := doc["text"].split()) >= 5:
            first.setdefault(" ".join(words), doc | {"text": " ".join(words), "words": len(words)})
    assert len(first) == 10
    assert pq.read_table(mr.folder / "clean").sort_by("id").to_pylist() == list(first.values())


def test_the_sample_that_scores_in_batches_finds_the_complaints(mr):
    out = mr("run", SAMPLES / "jobs/score_batches.py", SAMPLES / "corpus").stdout
    scores = list(map(json.loads, out.splitlines()))
    assert [it["id"] for it in scores] == [doc["id"] for doc in CORPUS]
    assert [it["id"] for it in scores if it["complaint"] > 0.5] == [1, 4, 9, 11, 15]


def test_text_stays_text_in_parquet_beside_a_nan_or_a_number():
    rows = [{"name": "a", "zip": "02134", "x": 1}, {"name": float("nan"), "zip": 90210, "x": float("nan")}]
    job = mrtree.Job(lambda value: rows, each="value", emits="records")
    table = mrtree.run(job, "once", engine="inline").to_arrow().to_pydict()
    assert (table["name"], table["zip"], str(table["x"])) == (["a", None], ["02134", "90210"], "[1.0, nan]")
