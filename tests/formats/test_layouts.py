"""Untidy tables: what is detected, what is refused, and what each reading flag does."""

import pytest
from support.reading import arguments, left_out, outcome

from mrtree import formats
from mrtree.errors import CallError, UsageError
from mrtree.formats import manifests
from mrtree.plan.stage import Reading

LOADS = [{"city": "Oslo", "kg": "3"}, {"city": "Rome", "kg": "4"}]
BODY = "city,kg\nOslo,3\nRome,4\n"
NAMES = {"names": ("city", "kg")}


@pytest.mark.parametrize(
    "content, reading, counts",
    [
        ("# scale 3, north gate\n# net, in kilograms\n" + BODY, {}, {"comment line": 2}),
        ("# a, b, c\n" * 40 + BODY, {}, {"comment line": 40}),
        ("Loads\n\n" + BODY + "\n,\n", {}, {"title line": 1, "empty line": 3}),
        ("sep=,\n" + BODY, {}, {"title line": 1}),
        ("Loads,,2024-01-31\n\n" + BODY, {}, {"title line": 1, "empty line": 1}),
        ("city,kg\nOslo,3\ncity,kg\nRome,4\n", {}, {"repeated header": 1}),
        ('\ufeff"city","kg"\r\nOslo,3\r\n\ufeff"city","kg"\r\nRome,4\r\n', {}, {"repeated header": 1}),
        (" city ,kg,\nOslo,3,\ncity , kg\nRome,4,\n", {}, {"repeated header": 1}),
        ("\0" * 300_000 + BODY, {}, {"leading zero byte": 300_000}),
        ('%a,"b\ncity,kg\n%c,"d\nOslo,3\n%\nRome,"4"\n', {"comment": "%"}, {"comment line": 3}),
        ("// note\n" * 20_000 + BODY, {"comment": "//"}, {"comment line": 20_000}),
        ('x,y\n1,"2\n' + BODY, {"skip": 2}, {"skipped line": 2}),
        ("some words\n" * 20_000 + BODY, {"skip": 20_000}, {"skipped line": 20_000}),
        ("Oslo,3\nRome,4\n", NAMES, {}),
        ("Oslo;3;\nRome;4;\n", NAMES | {"header": False}, {}),
        (BODY, NAMES, {"repeated header": 1}),
        ("a,b\nOslo,3\na,b\nRome,4\n", NAMES | {"header": True}, {"repeated header": 1}),
        ("'city','kg'\n'Oslo',3\n'Rome',4\n", {"quote": "'"}, {}),
        ("kg,n,city\n3,x,Oslo\n4,y,Rome\n", {"columns": ("city", "kg")}, {}),
    ],
    ids=range(19),
)
def test_an_untidy_table_reads_like_a_clean_one_and_no_line_goes_uncounted(save, content, reading, counts):
    path = save("a.csv", content)
    for size in None, 1, 1000:
        assert [list(it.items()) for it in arguments(path, "record", size, **reading)] == [
            list(it.items()) for it in LOADS
        ]
        assert left_out(path, "record", size, **reading) == counts


@pytest.mark.parametrize(
    "content, reading, names",
    [
        ("a,b, a,a\n1,2,3,4\n", {}, ["a", "b", "a.1", "a.2"]),
        ("a,a,a.1\n1,2,3\n", {}, ["a", "a.2", "a.1"]),
        (",,kg\nx,y,3\n", {}, ["Unnamed: 0", "Unnamed: 1", "kg"]),
        ("a,b,\n1,2,3\n", {}, ["a", "b", ""]),
        ('"a","b"\n"r1",1,2\n"r2",3,4\n', {}, ["", "a", "b"]),
        ("country,2019,2020\nUK,1,2\nUS,3,4\n", {}, ["country", "2019", "2020"]),
        ("country,1800,1850,1900\nUK,1,2,3\n", {}, ["country", "1800", "1850", "1900"]),
        ("country,2020-01,2020-02\nUK,1,2\n", {}, ["country", "2020-01", "2020-02"]),
        ("id,0.5,1.0\n1,2.5,3.5\n2,1,1\n", {}, ["id", "0.5", "1.0"]),
        ("0,1,2\n0.5,0.1,0.2\n", {}, ["0", "1", "2"]),
        (",0,1\n0,5,6\n1,7,8\n", {}, ["", "0", "1"]),
        ("# x,y\n1,2\n3,4\n", {}, ["# x", "y"]),
        ("## made by, a tool\n#chrom,pos\nx,1\ny,2\n", {}, ["#chrom", "pos"]),
        ("#,name\n1,Al\n", {}, ["#", "name"]),
        ("#tag,n\n#a,3\nb,4\n", {}, ["#tag", "n"]),
        ("#id,kg\nx,NA\ny,3\n", {}, ["#id", "kg"]),
        ("1,2\n3,4\n", {"header": True}, ["1", "2"]),
        ("a,b\nc,d\n", {"header": False}, ["1", "2"]),
        ("product tags\nred;small\nblue;large\n", {"delimiter": ","}, ["product tags"]),
        ("product tags\nred;small\nblue;large\n", {"delimiter": ";"}, ["red", "small"]),
    ],
)
def test_columns_get_their_names(save, content, reading, names):
    assert list(arguments(save("a.csv", content), **reading)[0]) == names


@pytest.mark.parametrize(
    "content, first",
    [
        (BODY + "Bonn,5\n\nMade by,Ann,Finance\nChecked by,Bob,Audit\n", LOADS[0]),
        ("a,b\n" + "x,y\n" * 9 + "\nMade by,Ann,Finance\nChecked by,Bob,Audit\n", {"a": "x", "b": "y"}),
        ("a,b,,\nv,w,,\nx,y,,on leave\n" + "t,u,,\n" * 30, {"a": "v", "b": "w", "": ""}),
        ("Teams,,,\n,,,\na,b,,\nx,y,,on leave\n" + "t,u,,\n" * 30, {"a": "x", "b": "y", "": "on leave"}),
        ("name,\nAl,\nBo,away\n" + "Cy,\n" * 30, {"name": "Al", "": ""}),
        ("Account:;DE1\nFrom:;01.01.2024\nTo:;31.01.2024\n\na;b;c\nx;y;1\n", {"a": "x", "b": "y", "c": "1"}),
        (
            "Holder;Al\nFrom;01.01.2024\nTo;31.01.2024\nSum;5\n\na;b;c\nx;y;1\n",
            {"a": "x", "b": "y", "c": "1"},
        ),
    ],
    ids=range(7),
)
def test_notes_are_left_out_but_never_the_rows_of_a_table(save, content, first):
    records, _ = outcome(save("a.csv", content))
    assert records[0][1] == first


@pytest.mark.parametrize(
    "content",
    [
        "5.1,3.5,100\n4.9,3.0,20\n",
        "Oslo,3\nRome,4\n",
        "Oslo,3\n",
        "7\n8\n9\n",
        "1e-5;NA;x\n2e-5;3;y\n",
        "2024-01-05 10:00:00,up\n2024-01-06 11:00:00,down\n",
        "Oslo,2019\nRome,2020\nBonn,2021\n",
        "al@example.org,Al\nbo@example.org,Bo\n",
        "red,small\nred,large\nblue,small\nred,small \n",
        "# made today\n1,2\n3,4\n",
    ],
)
@pytest.mark.parametrize("each", ["record", "chunk"])
def test_a_first_row_that_is_plainly_data_is_refused(save, content, each):
    path = save("a.csv", content)
    with pytest.raises(CallError, match=r"looks like data.*--no-header or --names"):
        outcome(path, each)
    rows = [line for line in content.splitlines() if line[0] != "#"]
    assert len(arguments(path, each, 1, header=False, comment="#")) == len(rows)


@pytest.mark.parametrize(
    "content, reading, message",
    [
        ("product tags\nred;small\nblue;large\n", {}, "may be a title, or the header of one column"),
        ("#a,b\n" + BODY, {}, "line 1 may be a comment or the header; pass --comment '#', or --skip 0"),
        ("# note, more\ncity,land\nOslo,NO\n", {}, "may be a comment or the header"),
        ("Where,Load,Load\ncity,kg,n\nOslo,3,1\n", {}, "pass --skip 1 to use the"),
        (BODY + "\ncity,kg,eur\nBern,5,6\nLinz,5,6\n", {}, "lines 1 and 5 both seem to start a table"),
        (BODY + "Bonn,5\n\nship,route,cars\nAda,north,6\n", {}, "pass --skip 5 to read the second"),
        ("1,2,3\n", NAMES, "--names gives 2 names, but line 1 has 3 cells"),
        ("x\n1,2\n3,4\n", {"skip": 1}, "line 2 looks like data"),
        (BODY, {"columns": ("town",)}, "--columns names 'town', but its columns are city, kg"),
        (BODY, {"sheet": "May"}, "--sheet does not apply"),
        ('{"a": 1}\n', {"columns": ("a",)}, "is JSON, to which --columns does not apply"),
        ("\0" * 5000, {}, "damaged: it holds only zero bytes"),
    ],
    ids=range(12),
)
def test_what_is_ambiguous_or_cannot_apply_is_refused_by_name(save, content, reading, message):
    with pytest.raises(CallError, match=message):
        outcome(save("a.txt", content), **reading)


@pytest.mark.parametrize(
    "content, advice, reading, cells",
    [
        ('n,part\n1,"a 5\\" pipe, bent"\n', "--escape", {"escape": "\\"}, ['a 5" pipe, bent']),
        ('n\tpart\n1\t"the \\"long\\" one"\n', "--escape", {"escape": "\\"}, ['the "long" one']),
        ("n,part\n1,a\\,b\n2,c\\\nd\n", "--escape", {"escape": "\\"}, ["a,b", "c\nd"]),
        (
            'n\tpart\n1\t"Best\n2\tleaks\n3\t24"\n',
            "--quote none",
            {"quote": "none"},
            ['"Best', "leaks", '24"'],
        ),
        ('n\tpart\n1\t"a\n2\tb"\n', "--quote '\"'", {"quote": '"'}, ["a\n2\tb"]),
        ('n,part\n1,"So" it goes\n', "--quote none", {"quote": "none"}, ['"So" it goes']),
        ("n,part\n1,'a,b'\n", '--quote "\'"', {"quote": "'"}, ["a,b"]),
        ("n,part\n1,a\n# done\n", "--comment '#'", {"comment": "#"}, ["a"]),
    ],
    ids=range(8),
)
def test_a_bad_row_names_the_flag_that_reads_it(save, content, advice, reading, cells):
    path = save("a.csv", content)
    assert advice in outcome(path)[1][0][1]
    for size in None, 1:
        assert [record["part"] for record in arguments(path, "record", size, **reading)] == cells


def test_one_column_keeps_a_word_that_equals_its_header_but_not_a_header_among_numbers(save):
    assert len(arguments(save("a.csv", "word\nwood\nword\n"))) == 2
    assert arguments(save("a.csv", "n\n1\nn\n2\n")) == [{"n": "1"}, {"n": "2"}]


@pytest.mark.parametrize(
    "content, reading, chunks",
    [
        ("1,2\n3,4\n", {"header": False}, ["1,2\n", "3,4\n"]),
        ("1,2\n3,4\n", {"names": ("a", "b")}, ["a,b\n1,2\n", "a,b\n3,4\n"]),
        ("a,a\n1,2\na,a\n#\n3,4\n", {"comment": "#"}, ["a,a\n1,2\n", "a,a\n3,4\n"]),
        ('a",b\n"1,2\n3",4\n', {"quote": "none"}, ['a",b\n"1,2\n', 'a",b\n3",4\n']),
    ],
)
def test_chunks_follow_the_same_layout(save, content, reading, chunks):
    assert [chunk.text for chunk in arguments(save("a.dat", content), "chunk", 1, **reading)] == chunks


@pytest.mark.parametrize(
    "each, reading, message",
    [
        ("line", {"header": False}, "--no-header is for the records and chunks of a table"),
        ("file", {"skip": 0}, "--skip is for"),
        ("chunk", {"columns": ("a",)}, "--columns is for the records of a table"),
        ("record", {"quote": "«"}, "--quote takes an ASCII character"),
        ("record", {"names": ("a", "a")}, "--names has 'a' twice"),
    ],
)
def test_a_flag_that_fits_no_input_of_the_job_is_a_usage_error(each, reading, message):
    with pytest.raises(UsageError, match=message):
        formats.check(each, Reading(**reading))


@pytest.mark.parametrize(
    "content, rows",
    [
        ("Files, all\n\nsize; Path\r\n1; a,b\r\n", [(3, ["size", "Path"]), (4, ["1", "a,b"])]),
        ('sep=:\npath:n\n"a\nb":1\n', [(2, ["path", "n"]), (4, ["a\nb", "1"])]),
        ("path\na;b\n", [(1, ["path"]), (2, ["a;b"])]),
    ],
)
def test_a_manifest_is_read_from_the_row_that_names_a_path(content, rows):
    assert list(manifests.rows(iter(content.splitlines(keepends=True)), ".csv")) == rows


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.1", "a.ndjson-20250101"])
def test_a_rotated_json_log_that_starts_inside_a_line_is_still_json(save, name):
    records, unreadable = outcome(save(name, 'end": 0}\n{"n": 1}\n'))
    assert records == [(2, {"n": 1})] and len(unreadable) == 1
