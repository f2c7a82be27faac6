"""Jobs that give records: filtering a corpus, removing its duplicates, and Arrow batches."""

import gzip
import random
import shutil
import sys
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from statistics import median
from string import ascii_lowercase

import orjson

from benchmarks import races
from benchmarks.measure import ANSWER, HERE, MRTREE, Bench, Command, Invalid, timed, watched
from benchmarks.results import MB, Entry, Figure, Result

FILES = 200
DOCUMENTS = 1_000  # in each file, of about 2,500 characters
REPEAT_EVERY = 10  # one document in so many repeats the text of an earlier one


def _texts(seed: object, words: str) -> Iterator[str]:
    dice = random.Random(f"corpus {seed}")
    while True:
        length = min(int(dice.lognormvariate(7.6, 0.65)), len(words) // 2)
        start = dice.randrange(len(words) - length)
        yield f"{dice.getrandbits(64):016x} {words[start : start + length]}"


def _make_corpus(root: Path, files: int) -> None:
    """Texts are windows on one long draw of words by Zipf's law. Repeats are of the file before."""
    from zlib_ng import gzip_ng

    dice, ranks = random.Random("corpus"), range(200_000)
    vocabulary = ["".join(dice.choices(ascii_lowercase, k=2 + rank.bit_length() // 3)) for rank in ranks]
    zipf = list(accumulate((rank + 1) ** -1.1 for rank in ranks))
    words = " ".join(dice.choices(vocabulary, cum_weights=zipf, k=min(20_000 * files, 2_000_000)))
    root.mkdir()
    earlier: list[str] = []
    for number in range(files):
        texts = [text for text, _ in zip(_texts(number, words), range(DOCUMENTS), strict=False)]
        texts[::REPEAT_EVERY] = (earlier or texts)[1::REPEAT_EVERY]
        docs = (
            {"id": number * DOCUMENTS + at, "url": f"https://example.org/{number}/{at}", "text": text}
            for at, text in enumerate(texts)
        )
        data = b"".join(orjson.dumps(doc) + b"\n" for doc in docs)
        (root / f"{number:04}.jsonl.gz").write_bytes(gzip_ng.compress(data, 3, mtime=0))
        earlier = texts


def _corpus(bench: Bench, times: int = 1) -> Path:
    return bench.data.find("corpus", times * bench.data.scaled(FILES, 2), _make_corpus)


def _job(bench: Bench, name: str, *arguments: str | Path) -> Command:
    return [*MRTREE, "run", HERE / "jobs" / name, *arguments, "-j", str(bench.workers), "--progress", "json"]


def _size(folder: Path) -> int:
    """Return the disk space that a folder's files take."""
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())


def _require_same_files(ours: Path, expected: Path) -> None:
    names = sorted(path.name for path in expected.iterdir())
    if sorted(path.name for path in ours.iterdir()) != names:
        raise Invalid(f"{ours} does not hold one file for each input")
    for name in names:
        if gzip.decompress((ours / name).read_bytes()) != gzip.decompress((expected / name).read_bytes()):
            raise Invalid(f"{name} differs from the Pool script's")


def filter_corpus(bench: Bench) -> Result:
    """Filter into a .jsonl.gz for each input; then again with one input changed."""
    seconds: dict[str, list[float]] = {"pool": [], "mrtree": [], "pool, zlib-ng": [], "mrtree rerun": []}
    for turn in range(bench.rounds):
        with bench.scratch() as folder:
            shutil.copytree(_corpus(bench), raw := folder / "raw")  # which also warms the page cache
            commands = {
                "pool": bench.record_peer("filter", raw, "pool"),
                "mrtree": _job(bench, "output_filter.py", raw, "--map-output", "clean/{rel}"),
                "pool, zlib-ng": bench.record_peer("filter", raw, "quick", "zlib-ng"),
            }
            for name in [*commands][turn % 3 :] + [*commands][: turn % 3]:
                seconds[name].append(timed(commands[name], folder))
            share = 100 * _size(folder / "state") / _size(folder / "clean")
            size_ratio = _size(folder / "clean") / _size(folder / "pool")
            if not turn:
                _require_same_files(folder / "clean", folder / "pool")
            changed = sorted(raw.iterdir())[-1]
            with gzip.open(changed, "ab") as file:
                file.write(orjson.dumps({"id": -1, "text": "new " * 300}) + b"\n")
            seconds["mrtree rerun"].append(timed(commands["mrtree"], folder))
            if b'"id":-1' not in gzip.decompress((folder / "clean" / changed.name).read_bytes()):
                raise Invalid("the rerun missed the changed input")

    def ratio(name: str, base: str) -> float:
        return median(own / other for own, other in zip(seconds[name], seconds[base], strict=True))

    targets = {"mrtree": 0.9}
    entries = [Entry(name, it, ratio(name, "pool"), target=targets.get(name)) for name, it in seconds.items()]
    figures = [
        Figure("rerun with one input changed / first run", ratio("mrtree rerun", "mrtree"), "x", 0.1),
        Figure("size of the store / the output", share, "%", 2),
        Figure("size of the output / the Pool script's", size_ratio, "x"),
    ]
    return Result(f"Filter {bench.data.scaled(FILES, 2):,} .jsonl.gz files into as many", entries, figures)


def distinct(bench: Bench) -> Result:
    """Remove duplicates from the corpus, and from one ten times as large. Each is run once."""
    figures, times = [], []
    for multiple in 1, 10:
        corpus = _corpus(bench, multiple)
        files = len(list(corpus.iterdir()))
        with bench.scratch() as folder:
            trace = watched(_job(bench, "output_distinct.py", corpus, "-o", "out/{shard}.jsonl.zst"), folder)
            found, wanted = _count_lines(folder / "out"), files * (DOCUMENTS - DOCUMENTS // REPEAT_EVERY)
            if found != wanted:
                raise Invalid(f"{found:,} records were kept, not {wanted:,}")
        times.append(trace.seconds)
        figures.append(Figure(f"time, {files:,} files", trace.seconds, "s"))
        figures.append(Figure(f"memory, {files:,} files", trace.memory / MB, "MB", 500))
    figures.append(Figure("time for each file, larger / smaller", times[1] / times[0] / 10, "x", 1.3))
    return Result("Remove the exact duplicates from a corpus, into .jsonl.zst shards", figures=figures)


def _count_lines(folder: Path) -> int:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    lines = 0
    for path in folder.iterdir():
        with zstd.open(path) as file:
            while block := file.read(MB):
                lines += block.count(b"\n")
    return lines


def arrow(bench: Bench) -> Result:
    races.need("pyarrow")
    rows, path = bench.data.scaled(5_000_000), bench.data.parquet()
    entrants = {
        "pool": bench.record_peer("arrow", path, ANSWER),
        "mrtree": bench.job("output_arrow.py", path),
    }
    title = f"Sum by key of {rows:,} rows of Parquet, by a group-by on each Arrow batch"
    return races.run(bench, races.Race(title, entrants, 1.0, figures=lambda traces: []))


WORKLOADS = {"filter": filter_corpus, "distinct": distinct, "arrow": arrow}
