import pytest
from support.reading import arguments, open_item, outcome

from mrtree.errors import CallError

CLEAN = [{"town": "Ely", "kind": "city", "size": "20"}, {"town": "Rye", "kind": "port", "size": "4"}]
BODY = "town,kind,size\nEly,city,20\nRye,port,4\n"

SAVED = {
    "clean": BODY,
    "no last line end": BODY[:-1],
    "bom": "\ufeff" + BODY,
    "crlf": BODY.replace("\n", "\r\n"),
    "doubled cr": BODY.replace("\n", "\r\r\n"),
    "classic mac": BODY.replace("\n", "\r"),
    "semicolons": BODY.replace(",", ";"),
    "tabs": BODY.replace(",", "\t"),
    "pipes": BODY.replace(",", "|"),
    "sep line": "\ufeffsep=;\r\n" + BODY.replace(",", ";"),
    "quoted sep line": '"sep=:"\n' + BODY.replace(",", ":"),
    "title": "Towns\n" + BODY,
    "title and gap": "Towns of England\n\n" + BODY,
    "padded titles": "Towns,,\nExported 2024-01-02,,\n,,\n" + BODY,
    "title with commas": "Towns, ports, cities\n\n" + BODY,
    "title with a comma above semicolons": "Towns, 2024\n" + BODY.replace(",", ";"),
    "title with a quote": 'Towns on the 1" map\n' + BODY,
    "comment": "# towns\n" + BODY,
    "empty rows": "\n\n" + BODY.replace("\n", "\n\n,,\n  \n"),
    "padded header": BODY.replace("town,kind,size", " town ,kind\t,size  "),
    "spaces after commas": 'town, kind, size\nEly, "city", 20\nRye, port, 4\n',
    "all quoted": '"town","kind","size"\n"Ely","city","20"\n"Rye","port","4"\n',
    "empty last columns": BODY.replace("\n", ",,\n"),
    "empty first column": "".join(f",{line}\n" for line in BODY.split()),
    "delimiter after each row": "town,kind,size\nEly,city,20,\nRye,port,4,\n",
    "delimiter after the header": BODY.replace("size", "size,"),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_table_as_people_save_it_reads_like_a_clean_one(save, form, name):
    path = save(name, SAVED[form])
    assert arguments(path) == arguments(path, split_size=1) == CLEAN


@pytest.mark.parametrize(
    "content, records",
    [
        ("a;b\n1,5;2,5\n", [{"a": "1,5", "b": "2,5"}]),
        ('a,b\n5" pipe,2\n6" pipe,3\n', [{"a": '5" pipe', "b": "2"}, {"a": '6" pipe', "b": "3"}]),
        ('a\tb\n"So" it goes\t2\n', [{"a": '"So" it goes', "b": "2"}]),
        (",b\n0,x\n", [{"": "0", "b": "x"}]),
        ("a,b\n,x\n007, y \n", [{"a": "", "b": "x"}, {"a": "007", "b": " y "}]),
        ("tags\nx;y\nz;w\n", [{"tags": "x;y"}, {"tags": "z;w"}]),
        ("Sales\n\nland,2019,2020\nUK,1,2\n", [{"land": "UK", "2019": "1", "2020": "2"}]),
        ("a,b,c\n1,,\n", [{"a": "1", "b": "", "c": ""}]),
        ('"a\nb",c\n1,2\n', [{"a\nb": "1", "c": "2"}]),
        ("a,b\n", []),
        ('"{x}\'\\",cell0\n1,2\n', [{"{x}'\\": "1", "cell0": "2"}]),
        (f'a,b\n"{"x" * 200_000}",2\n', [{"a": "x" * 200_000, "b": "2"}]),
    ],
    ids=range(12),
)
def test_cells_are_read_as_written(save, content, records):
    assert arguments(save("a.csv", content)) == records


@pytest.mark.parametrize(
    "row, why",
    [
        (b"1", "1 cell where the header has 2"),
        (b"1,2,3", "3 cells where the header has 2; quote cells that hold ','"),
        (b"1,5,", "3 cells"),
        (b'1,"open', "a quote is not closed"),
        (b'1,"shut" not', "text follows it"),
        (b"1,caf\xe9", "not UTF-8; pass --encoding"),
        (b"1,a\rb", "carriage return"),
    ],
)
@pytest.mark.parametrize("last", [b"5,6", b'5,"6"'])
def test_a_bad_row_costs_only_itself_and_has_its_line(save, row, why, last):
    good, bad = outcome(save("a.csv", b'Title\n\na,b\n"1\n1",2\n%b\n3,4\n%b\n' % (row, last)))
    assert [(line, record["b"]) for line, record in good] == [(4, "2"), (7, "4"), (8, "6")]
    assert [line for line, _ in bad] == [6]
    assert why in bad[0][1]


@pytest.mark.parametrize(
    "content",
    ["amount\n1,5\n2,5\n3,5\n", "name\nSmith, Jo\nDoe, Al\nRoe, Bo\n", "a,b\nx,y,z\nu,v,w\nr,s,t\n"],
)
def test_a_header_above_wider_rows_is_not_taken_for_a_title(save, content):
    good, bad = outcome(save("a.csv", content))
    assert (good, [line for line, _ in bad]) == ([], [2, 3, 4])


def test_a_table_above_another_is_not_taken_for_a_title(save):
    path = save("a.csv", "a,b,c\n1,2,3\n\nw,x,y,z\n1,2,3,4\n5,6,7,8\n")
    with pytest.raises(CallError, match="lines 1 and 4 both seem to start a table"):
        outcome(path)
    good, bad = outcome(path, skip=0)
    assert (good, [line for line, _ in bad]) == ([(2, {"a": "1", "b": "2", "c": "3"})], [4, 5, 6])


@pytest.mark.parametrize(
    "content, message",
    [
        (b'a,"b\n1,2\n3,4\n', "a quote in its header or title is not closed"),
        (b"a,b\n" + b"1,2,3\n" * 20, "line 1 was taken for the header and has 2 cells"),
        (b"a;b,c\n1;2,3\n", "',' or by ';'; pass --delimiter"),
        ("a,b\n1,2\n".encode("utf-16"), "pass --encoding utf-16"),
        ("a,b\n1,2\n".encode("utf-16-le"), "pass --encoding"),
        ("größe,b\n1,2\n".encode("cp1252"), "pass --encoding"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(save, content, message):
    with pytest.raises(CallError, match=message):
        outcome(save("a.csv", content))


def test_the_delimiter_option_settles_it(save):
    path = save("a.csv", "a;b,c\n1;2,3\n")
    assert arguments(path, delimiter=";") == [{"a": "1", "b,c": "2,3"}]
    assert open_item(path, "record", delimiter=";").delimiter == ";"


def test_each_chunk_has_the_header_without_title_or_padding(save):
    path = save("a.csv", "\ufeffTitle\n\n a ;b\n1;é\n2;y".encode())
    assert [chunk.text for chunk in arguments(path, "chunk", 1)] == ["a;b\n1;é\n", "a;b\n2;y\n"]


@pytest.mark.parametrize(
    "content, chunks",
    [
        ("a,b\n1,2\n3,4\n", ["a,b\n1,2\n", "a,b\n3,4\n"]),
        ("12:00:00,123 up\n12:00:01,456 down\n", ["12:00:00,123 up\n", "12:00:01,456 down\n"]),
        ("one\ntwo\n", ["one\n", "two\n"]),
        ("Well, then\nYes, please\n", ["Well, then\n", "Yes, please\n"]),
        ("x;1,2\ny;3,4\n", ["x;1,2\n", "y;3,4\n"]),
    ],
)
def test_chunks_of_stdin_repeat_a_header_only_if_it_is_plainly_a_table(save, content, chunks):
    assert [chunk.text for chunk in arguments(save("spool", content), "chunk", 1, name="-")] == chunks
