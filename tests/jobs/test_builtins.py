import os

import pytest


def run(mr, *arguments, **options):
    return mr.pairs("run", *arguments, "--engine", "inline", **options)


def test_wordcount_and_index(mr):
    mr.write("in/a", "The the\tthe,\nthe"), mr.write("in/b", "the")
    assert run(mr, "wordcount", "in") == run(mr, "wordcount", "in", "--each", "line")
    assert run(mr, "wordcount", "in") == [("The", 1), ("the", 3), ("the,", 1)]
    assert run(mr, "index", "in") == [("The", ["in/a"]), ("the", ["in/a", "in/b"]), ("the,", ["in/a"])]


def test_extensions(mr):
    for name in "a.gleam", "b.gleam", "c.md", "Makefile":
        mr.write(f"in/{name}")
    assert run(mr, "extensions", "in") == [("gleam", 2), ("md", 1)]


def test_duplicates_reads_only_files_that_share_a_size(mr):
    for name, text in {"a": "same", "b": "same", "c": "diff"}.items():
        mr.write(f"in/{name}", text)
    os.link(mr.folder / "in/a", mr.folder / "in/z")
    os.truncate(mr.write("in/huge"), 1 << 40)  # sparse; reading it would take an hour
    assert [files for _, files in run(mr, "duplicates", "in")] == [["in/a", "in/b"]]
    (mr.folder / "in/huge").unlink()


def test_duplicates_notices_a_file_that_changed_at_the_same_size(mr):
    mr.write("in/a", "same"), mr.write("in/b", "same")
    assert len(run(mr, "duplicates", "in")) == 1
    mr.write("in/b", "diff")
    assert run(mr, "duplicates", "in") == []


@pytest.mark.parametrize(
    "table",
    [
        "region,amount\nNorth,1234.5\nNorth,-2\n",
        '\ufeffREGION , Amount\r\nNorth,"1,234.5"\r\n\r\nNorth ,-2\r\n',
        "sep=;\nSales;\n\nRegion;Amount\nNorth;1.234,5\n;\nNorth;-2\nNorth;\n",
        "region\tamount\nNorth\t1 234,50\nNorth\t-2\n",
    ],
)
def test_stats_reads_a_table_as_people_save_it(mr, table):
    mr.write("sales.csv", table.encode())
    expected = {"count": 2, "sum": 1232.5, "min": -2, "max": 1234.5, "mean": 616.25}
    assert run(mr, "stats", "sales.csv", "--set", "by=region", "--set", "of=amount") == [("North", expected)]


@pytest.mark.parametrize(
    ("table", "told"),
    [
        (b"region;amount\nNorth;1.234\n", "--set decimal="),
        (b"region,amount\nNorth,$5\n", "sales.csv:2"),
        (b"region,amount\nNorth,1,5\n", "--delimiter"),
        (b"region,amount\nN\xf8rd,1\n", "--encoding"),
        (b"shop,region,amount\nQuay,North,1\nTotal:,,1\n", "a row of totals"),
        (b"region,total\nNorth,1\n", "amount"),
    ],
)
def test_stats_names_what_it_cannot_be_sure_of(mr, table, told):
    mr.write("sales.csv", table)
    done = mr("run", "stats", "sales.csv", "--set=by=region", "--set=of=amount", "--engine=inline", code=None)
    assert done.returncode and told in done.stderr and not done.stdout


def test_any_name_works_and_stays_text_on_a_terminal(mr):
    names = ["-n", "a b", "[x]", "$(id)", "l\nb", "\x1b[31m", os.fsdecode(b"caf\xe9")]
    for name in names:
        mr.write(f"in/{name}", "w")
    assert run(mr, "index", "in") == [("w", sorted(f"in/{name}" for name in names))]
    for name in names:
        mr.write(f"in/{name}", b"\xff")
    said = mr("run", "index", "in", "--name", "job", code=3).stderr
    for text in said, mr("status", "job").stdout, mr("show", "job", "/").stdout:
        assert "in/\\x1b[31m" in text and "in/l\\nb" in text and "caf\\xe9" in text and "\x1b" not in text


def test_a_closed_pipe_ends_quietly(mr):
    mr.write("a", " ".join(map(str, range(100_000))))
    process = mr.start("run", "wordcount", "a", "-q")
    assert process.stdout.readline() == '{"key":"0","value":1}\n'
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (0, "")
    process.stdout = None
