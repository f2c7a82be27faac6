import gzip
import os
import pickle
import threading

import pytest

from mrtree.errors import MrtreeError
from mrtree.formats import manifests
from mrtree.options import Options
from mrtree.sources.listing import InputListing

ALL = ["d/a.txt", "d/b.md", "d/sub/c.txt", "d/z.txt"]


@pytest.fixture(autouse=True)
def folder(save, tmp_path, monkeypatch):
    for name in [*ALL, "d/.secret", "d/.git/config"]:
        save(name)
    monkeypatch.chdir(tmp_path)


def listing(*arguments, each="file", never=(), **options):
    """A finished listing, with its `names`, its `roots` as (first index, root), and its `page_sizes`."""
    how = {"values": each == "value", "never": [*map(os.path.abspath, never)], "spool": ".spool"}
    made = InputListing(arguments, Options.parse(options), read_rows=manifests.rows, **how)
    made = pickle.loads(pickle.dumps(made))
    made.names, made.roots, made.page_sizes = [], [], []
    for page in made.pages():
        if not made.roots or made.roots[-1][1] != page.root:
            made.roots.append((len(made.names), page.root))
        made.names += page.names
        made.page_sizes.append(len(page.names))
    return made


def names(*arguments, **options):
    return listing(*arguments, **options).names


def test_a_folder_is_walked_in_sorted_order_and_hidden_entries_are_counted():
    assert (names("d"), listing("d").hidden) == (ALL, 2)
    assert names("d", hidden=True) == ["d/.git/config", "d/.secret", *ALL]


def test_order_is_kept_and_a_repeat_counts_once_however_it_is_spelled():
    os.symlink("d", "link")
    manifest = listing("d/z.txt", "./d/sub", "link", os.path.abspath("d"), "d/sub/../a.txt")
    assert manifest.names == ["d/z.txt", "./d/sub/c.txt", "link/a.txt", "link/b.md"]
    assert manifest.roots == [(0, "d/z.txt"), (1, "./d/sub"), (2, "link")]


@pytest.mark.parametrize(
    "arguments, options, expected",
    [
        (["d/*.txt"], {}, ["d/a.txt", "d/z.txt"]),
        (["**/*.txt"], {}, ["d/a.txt", "d/sub/c.txt", "d/z.txt"]),
        (["d/**"], {}, ALL),
        (["d/[ab].*"], {}, ALL[:2]),
        (["d/.s*"], {}, ["d/.secret"]),
        (["d"], {"include": "*.md"}, ["d/b.md"]),
        (["d"], {"include": "sub/*"}, ["d/sub/c.txt"]),
        (["d"], {"exclude": ["sub", "z.*"]}, ALL[:2]),
        (ALL, {"exclude": "sub/"}, ["d/a.txt", "d/b.md", "d/z.txt"]),
    ],
)
def test_globs_and_filters(arguments, options, expected):
    assert names(*arguments, **options) == expected


def test_a_name_that_looks_like_a_glob_is_the_file_of_that_name(save):
    save("d/[ab].txt")
    assert names("d/[ab].txt") == ["d/[ab].txt"]


def test_a_loop_of_links_and_a_pipe_do_not_stop_a_walk():
    os.symlink("..", "d/sub/up")
    os.mkfifo("d/pipe")
    assert names("d") == ALL


@pytest.mark.parametrize("arguments", [["d"], ["d/**/*"], ALL])
def test_the_output_and_the_store_are_never_inputs(arguments):
    assert names(*arguments, never=["d/z.txt", "d/sub"]) == ALL[:2]


def test_a_growing_list_of_files_has_the_same_source():
    assert listing("d/a.txt").sources == listing("d/a.txt", "d/z.txt").sources == (os.path.abspath("d"),)


@pytest.mark.parametrize(
    "arguments, options, message",
    [
        ([], {}, "no inputs; name files"),
        (["nowhere"], {}, "cannot read the input nowhere"),
        (["d/*.pdf"], {}, "nothing matches"),
        (["d"], {"include": "*.pdf"}, "pass --allow-empty"),
        ([], {"manifest": "nowhere"}, "cannot read the manifest nowhere"),
    ],
)
def test_no_input_is_an_error(arguments, options, message):
    with pytest.raises(MrtreeError, match=message):
        listing(*arguments, **options)


def test_no_input_may_be_allowed():
    assert names("d/*.pdf", allow_empty=True) == []


@pytest.mark.parametrize(
    "name, content",
    [
        ("m.txt", "d/a.txt\nd/b.md"),
        ("m.txt", "\ufeffd/a.txt\r\n\r\n  \r\nd/b.md\r\n"),
        ("m.txt", "d/a.txt\rd/b.md\r"),
        ("m.txt", '"d\\a.txt"\n  d/b.md \n'),
        ("m.txt", "d/a.txt\r\nd/b.md\r\n".encode("utf-16")),
        ("m.txt", "path\nd/a.txt\nd/b.md\n"),
        ("m.txt.gz", gzip.compress(b"d/a.txt\nd/b.md\n", mtime=0)),
        ("m.csv", "d/a.txt\nd/b.md\n"),
        ("m.csv", 'id,path\n"1,\n1",d/a.txt\n,\n2,"d/b.md"\n'),
        ("m.csv", "sep=;\nFiles;\n\n Path ;n\nd/a.txt;1,5\nd/b.md;2\n"),
        ("m.tsv", "n\tPATH\n1\td/a.txt\n2\td/b.md\n"),
        ("m.json", '[\n "d/a.txt",\n {"Path": "d/b.md"}\n]'),
        ("m", '{"path": "d/a.txt"}\n{"path": "d/b.md"}\n'),
    ],
)
def test_a_manifest_as_people_save_it(save, name, content):
    save(name, content)
    assert names(manifest=name) == ALL[:2]


@pytest.mark.parametrize(
    "name, content, options, message",
    [
        ("m.csv", "id,file\n1,d/a.txt\n", {}, "no path column"),
        ("m.csv", "path,n\nd/a,b.txt,1\n", {}, "line 2: more cells"),
        ("m.csv", "path,path\na,b\n", {}, "exactly one column"),
        ("m.json", '["d/a.txt", 7]', {}, "entry 2"),
        ("m.json", '["d/a.txt", ', {}, "broken JSON"),
        ("m.txt", "d/a.txt\0", {}, "pass -0"),
        ("m.txt", "d/a.txt\n", {"null": True}, "leave out -0"),
    ],
)
def test_a_bad_manifest_is_refused_with_the_cause(save, name, content, options, message):
    save(name, content)
    with pytest.raises(MrtreeError, match=message):
        listing(manifest=name, **options)


def test_awkward_names_survive_a_nul_separated_manifest(save):
    awkward = [" a ", "b\nc", '"q"', "-rf", "$(x)", "\x1b[31m", os.fsdecode(b"caf\xe9")]
    save("m", b"\0".join(map(os.fsencode, [*awkward, "-"])))
    assert names(manifest="m", null=True) == [*awkward, "./-"]


def test_relative_paths_start_where_the_files_are(save):
    save("d/here", "d/a.txt\nd/gone\n")
    save("d/beside", "a.txt\ngone\n")
    assert names(manifest="d/here") == names(manifest="d/beside") == ["d/a.txt", "d/gone"]


def test_paths_found_in_both_places_need_a_root(save):
    save("a.txt")
    save("d/m", "a.txt\n")
    with pytest.raises(MrtreeError, match="--root"):
        listing(manifest="d/m")
    assert names(manifest="d/m", root="d") == ["d/a.txt"]


def test_values_are_the_lines_themselves(save):
    save("m", "\ufeffhttp://a/?q=1,2\r\n\r\npath\r\n7\r\n")
    assert names("7", manifest="m", each="value") == ["7", "http://a/?q=1,2", "path"]


def test_a_long_list_comes_in_growing_pages_without_its_repeats(save):
    paths = [f"d/{number:05}" for number in range(3000)]
    save("m", "\n".join([*paths, "./d/00007", *paths[::-1]]))
    made = listing(manifest="m")
    assert (made.names, made.page_sizes) == (paths, [256, 512, 1024, 1208])


def test_a_manifest_may_be_a_pipe(tmp_path):
    os.mkfifo("pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=["d/a.txt\n"]).start()
    assert names(manifest="pipe") == ALL[:1]


@pytest.mark.parametrize("arguments", [["d"], ["d/*"], ["d/z.txt"], ["*/z.txt"], ["link"], ["e"]])
def test_an_excluded_file_that_would_have_been_an_input_is_reported(arguments):
    os.symlink("d/z.txt", "link")
    os.mkdir("e")
    os.symlink("../d/z.txt", "e/link")
    how = {"never": ["d/z.txt", "d/absent"], "allow_empty": True}
    assert listing(*arguments, **how).outputs_found == [os.path.abspath("d/z.txt")]
    assert listing(*arguments, include="*.md", **how).outputs_found == []


def test_what_spark_keeps_beside_parquet_files_is_hidden(save):
    parts = ["t/year=2024/month=1/part-0.parquet", "t/year=2025/month=1/part-0.parquet"]
    for name in *parts, "t/_SUCCESS", "t/_temporary/0/part-1.parquet", "t/year=2025/month=1/_metadata":
        save(name)
    assert names("t") == names("t/*") == names("t/**/*.parquet") == parts
    assert (listing("t").hidden, len(names("t", hidden=True))) == (3, 5)
    save("d/_SUCCESS")
    assert names("d") == ["d/_SUCCESS", *ALL]
