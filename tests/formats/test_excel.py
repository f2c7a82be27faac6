import datetime

import openpyxl
import pandas
import pytest
import xlwt
from support.reading import arguments, left_out, outcome

import mrtree
from mrtree.errors import CallError
from mrtree.jobs import stats

LOADS = [["city", "kg"], ["Oslo", 3], ["Rome", 4.5]]
RECORDS = [{"city": "Oslo", "kg": "3"}, {"city": "Rome", "kg": "4.5"}]


@pytest.fixture
def workbook(tmp_path):
    def workbook(name="a.xlsx", **sheets):
        book = openpyxl.Workbook()  # its first sheet stays empty
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / name)
        return tmp_path / name

    return workbook


def test_cells_are_the_strings_that_a_csv_file_would_hold(workbook):
    cells = {
        7.0: "7",
        0.1 + 0.2: "0.3",
        123456789012345: "123456789012345",
        "007": "007",
        "a\nb": "a\nb",
        True: "TRUE",
        datetime.date(2024, 2, 29): "2024-02-29",
        datetime.datetime(2024, 2, 29, 13, 5): "2024-02-29T13:05:00",
        datetime.time(8, 30): "08:30:00",
        datetime.timedelta(hours=30, seconds=5): "30:00:05",
        None: "",
    }
    path = workbook(data=[["name", "value"], *(["x", value] for value in cells)])
    assert [record["value"] for record in arguments(path)] == list(cells.values())


def test_one_remark_beside_a_table_is_a_nameless_column(workbook):
    rows = [*LOADS, *[["Bonn", 1]] * 200, ["Graz", 2, None, "check"]]
    records = arguments(workbook(May=rows))
    assert records[0] == RECORDS[0] | {"": ""} and records[-1] == {"city": "Graz", "kg": "2", "": "check"}


def test_a_decimal_comma_applies_to_text_and_not_to_numbers(workbook, mr):
    path = workbook(May=[["city", "kg"], ["Oslo", 1.125], ["Oslo", 12.5], ["Oslo", "1.000,25"]])
    done = mr("run", "stats", path, "--set=by=city", "--set=of=kg", "--set=decimal=,")
    assert '"sum":1013.875' in done.stdout
    assert mrtree.run(stats.job("city", "kg", decimal=","), [path])["Oslo"]["sum"] == 1013.875


def test_each_kind_of_workbook_is_read(tmp_path, workbook):
    pandas.DataFrame(LOADS[1:], columns=LOADS[0]).to_excel(tmp_path / "a.ods", index=False)
    sheet = (book := xlwt.Workbook()).add_sheet("May")
    for at, row in enumerate(LOADS):
        for column, value in enumerate(row):
            sheet.write(at, column, value)
    book.save(tmp_path / "a.xls")
    (tmp_path / "text.xls").write_text("city\tkg\nOslo\t3\nRome\t4.5\n")
    paths = [
        workbook(May=LOADS),
        workbook("unnamed", May=LOADS),
        *tmp_path.glob("*.ods"),
        *tmp_path.glob("*.xls"),
    ]
    assert [arguments(path, split_size=1) for path in paths] == [RECORDS] * 5


@pytest.mark.parametrize("size", [None, 1])
def test_a_sheet_has_the_layout_rules_and_the_row_numbers_of_its_table(workbook, size):
    rows = [[], ["Loads"], [], *LOADS[:2], [], LOADS[0], LOADS[2]]
    path = workbook(May=[[None, *row] for row in rows])
    assert outcome(path, "record", size) == (list(zip([5, 8], RECORDS, strict=True)), [])
    assert left_out(path, "record", size) == {"empty line": 3, "title line": 1, "repeated header": 1}
    path = workbook(May=[["x", "y"], ["#", 1], *LOADS[1:]])
    assert arguments(path, "record", size, skip=1, comment="#", names=("city", "kg")) == RECORDS


def test_a_sheet_is_chosen_by_name(workbook):
    assert arguments(workbook(May=[["a"], ["b"]], June=LOADS), sheet="June") == RECORDS
    assert arguments(workbook(), split_size=1) == []


@pytest.mark.parametrize(
    "sheets, each, reading, message",
    [
        (
            {"May": LOADS, "June": LOADS},
            "record",
            {},
            "several sheets have data: 'May', 'June'; pass --sheet",
        ),
        (
            {"May": LOADS},
            "record",
            {"sheet": "may"},
            "--sheet names 'may', but its sheets are 'Sheet', 'May'",
        ),
        ({"May": LOADS[1:]}, "record", {}, "line 1 looks like data"),
        ({"May": LOADS}, "record", {"delimiter": ";"}, "is a workbook, to which --delimiter does not apply"),
        ({"May": LOADS}, "line", {}, "is a workbook, not text"),
    ],
)
def test_refusals_name_the_cause(workbook, sheets, each, reading, message):
    with pytest.raises(CallError, match=message):
        outcome(workbook(**sheets), each, **reading)


def test_a_damaged_workbook_is_not_an_empty_one(workbook, save):
    data = workbook(May=LOADS).read_bytes()
    for damaged in b"", bytes(len(data)), data[: len(data) // 2], b"<html><table>":
        with pytest.raises(CallError, match=r"damaged|is HTML"):
            outcome(save("b.xlsx", damaged))
