"""CSV, JSON Lines and workbooks, as people save them."""

import gzip
import json
from datetime import datetime

import polars as pl
import pytest
import xlsxwriter
from whole_tables import read_table

from mclog.errors import MclogError
from mclog.io import lines
from mclog.io.sheets import header_hint
from mclog.io.source import open_source

CLEAN = "state,action,prob\ncafé,go,0.25\ncafé,stop,0.75\nlow stock,go,1\n"
ROWS = [("café", "go", 0.25), ("café", "stop", 0.75), ("low stock", "go", 1.0)]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)
QUOTED = "".join(",".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in CLEAN.splitlines())

SAVED = {
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "semicolons and decimal commas": SEMICOLONS,
    "a title with a comma above semicolons": "Policy, 2024\n" + SEMICOLONS,
    "sep line": "sep=;\r\n" + SEMICOLONS,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "empty rows": f"\n{HEADER}\n,,\n\n  \n{BODY},,\r\n,,,,\n",
    "title": 'The 5" policy,,\nAuthor,A,\n,,\n' + CLEAN,
    "title with a stray quote": '"Best" policy\n' + CLEAN,
    "title with an open quote": '"Best policy\n' + CLEAN,
    "comments": "# made on Monday, by hand, twice\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "padding": CLEAN.replace(",", " ,  ").replace("\n", " \n"),
    "all quoted": QUOTED + '"","",""\n',
    "quoted and padded": QUOTED.replace(",", ", "),
    "index column": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "empty last columns": CLEAN.replace("\n", ",,\n"),
    "only rows end in a separator": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "only the header ends in a separator": HEADER + ",\n" + BODY,
    "percentages": CLEAN.replace("0.25", "25%").replace("0.75", "75 %").replace(",1\n", ",100%\n"),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode()),
}


def saved(folder, content, name="t.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving_gives_the_clean_table(tmp_path, way):
    table = read_table(saved(tmp_path, SAVED[way]), {"prob": "number"})
    assert (table.columns, table.rows()) == (["state", "action", "prob"], ROWS)


@pytest.mark.parametrize("size", [1, 2, 7])
def test_blocks_may_end_anywhere(tmp_path, monkeypatch, size):
    monkeypatch.setattr(lines, "BLOCK_BYTES", size)
    text = 'Title\r\na,b\r\n"x,\r\n""é""",1\r\n,\r\n5" disk,2\r\n" y ",3'
    assert read_table(saved(tmp_path, text)).rows() == [('x,\r\n"é"', 1), ('5" disk', 2), (" y ", 3)]


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "Größe"), ("cp1251", "высокий запас")])
def test_a_windows_encoding_that_shows_only_late(tmp_path, monkeypatch, encoding, word):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 404)
    path = saved(tmp_path, ("a,b\n" + "x,1\n" * 100 + f"{word},2\n").encode(encoding))
    assert read_table(path).row(-1) == (word, 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv is empty"),
        ("\n,,\n", "t.csv is empty"),
        ("a,b\n", "no rows"),
        ("a,b,c\n1,2,3\n\n4,5\n6,7,8\n", "row 2 has 2 cells where the table has 3"),
        ("a,b\n1,0,5\n2,0,5\n3,0,5\n", "row 1 has 3 cells"),
        ("a,b\n1,2,\n3,4,5\n", "row 2 has more cells"),
        ('a,b\n1,2\n3,"x\n4,5\n', "row 2 has a quote"),
        ('a,b\n1,"x\n2,y\n3,"z\n', "row 1 has a quote"),
        ('a,"b,c\nx,x,y\nx,y,y\n', "the header has a quote"),
        ('"a,b,c\nx,"x",x\nx,y,y\n', "the header has a quote"),
        ('a,b,c\nx,x,"y\n"x",x,y\n', "row 1 has a quote"),
        ('a;b\n1;"0,5\n2;0,5\n3;0,5\n4;0,5\n', "row 1 has a quote"),
        ("a,b,a\n1,2,3\n", "2 columns named a"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut off"),
        (b"\x80\x04\x95 pickled", "pickle"),
        (CLEAN.replace("é", "e").encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(MclogError, match=message):
        read_table(saved(tmp_path, content))


def test_lines_inside_quotes_do_not_choose_the_separator(tmp_path):
    code = "x = 1;\ny = 2;\nz = 3;\n"
    assert read_table(saved(tmp_path, f'a,b\n"{code}",1\n')).rows() == [(code, 1)]


def test_a_repeated_name_matters_only_if_chosen(tmp_path):
    with open_source(saved(tmp_path, "a,b,a\n1,2,3\n")) as source:
        assert source.columns == ["a", "b"]
        assert next(source.select({"b": "label"}).parts[0].frames()).rows() == [(2,)]


def test_numeric_column_names_stay_the_header(tmp_path):
    assert read_table(saved(tmp_path, "Policy\nstate,0,1\nA,,1\nB,1,\n")).columns == ["state", "0", "1"]


def test_types_and_row_numbers_span_the_whole_column(tmp_path):
    path = saved(tmp_path, "a,b,c\n" + "7,1,1\n" * 300_000 + "007,0.5,x\n")
    assert read_table(path)[[0, -1]].rows() == [("7", 1.0, "1"), ("007", 0.5, "x")]
    with pytest.raises(MclogError, match=r"t\.csv: column c, row 300,001: 'x' is not a number"):
        read_table(path, {"c": "number"})


def test_other_columns_settle_a_doubtful_comma(tmp_path):
    kinds = {"a": "number", "b": "number"}
    assert read_table(saved(tmp_path, "a;b;s\n1,250;0,5;2,5\n"), kinds).row(0) == (1.25, 0.5, 2.5)
    assert read_table(saved(tmp_path, "a;b;s\n1,250;0.5;2,5\n"), kinds).row(0) == (1250, 0.5, "2,5")
    with pytest.raises(MclogError, match="ambiguous"):
        read_table(saved(tmp_path, "a;b\n1,250;2\n"), kinds)


@pytest.mark.parametrize("size", [16, 1 << 20])
def test_json_lines(tmp_path, monkeypatch, size):
    monkeypatch.setattr(lines, "BLOCK_BYTES", size)
    records = [
        {"id": 2**53 + 1, "s": {"x": 1, "y": 'a"b'}, "v": None, "r": 1, "junk": [1]},
        {"r": float("inf"), "id": 2.0, "s": {"y": "c", "x": 2}, "v": [0.5], "junk": {"a": 1}, "end": True},
    ]
    path = saved(tmp_path, "\n\n".join(map(json.dumps, records)), "t.jsonl")
    with open_source(path) as source:
        parts = source.select({"id": "id", "s": "label", "v": "label", "r": "number", "end": "flag"}).parts
        assert [row for part in parts for frame in part.frames() for row in frame.rows()] == [
            (2**53 + 1, {"x": 1, "y": 'a"b'}, None, 1.0, None),
            (2, {"x": 2, "y": "c"}, [0.5], float("inf"), True),
        ]


def test_a_json_array_of_objects(tmp_path):
    records = [dict(zip(HEADER.split(","), row, strict=True)) for row in ROWS]
    assert read_table(saved(tmp_path, json.dumps(records, indent=2), "t.json")).rows() == ROWS


def test_a_cut_json_line_is_named(tmp_path):
    with pytest.raises(MclogError, match="line 3 is not one whole JSON object"):
        read_table(saved(tmp_path, '{"a": 1}\n\n{"a": 2', "t.jsonl"))


def test_a_workbook_with_notes_a_title_and_gaps(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["Read me", "first"])
        sheet, dates = book.add_worksheet(), book.add_format({"num_format": "yyyy-mm-dd"})
        sheet.write(1, 1, "Policy")
        sheet.write_row(3, 1, ["state", "id", "prob", "on", "at"])
        sheet.write_row(4, 1, ["1.10", 7, 0.123456789012345, True])
        sheet.write_row(6, 1, [1.1, "007", 1e-12, False])
        for row in (4, 6):
            sheet.write(row, 5, datetime(2024, 1, row, 12), dates)
    assert read_table(tmp_path / "t.xlsx", {"prob": "number", "at": "time"}).rows() == [
        ("1.10", "7", 0.123456789012345, True, datetime(2024, 1, 4, 12)),
        ("1.1", "007", 1e-12, False, datetime(2024, 1, 6, 12)),
    ]


def test_two_sheets_of_data_are_not_chosen_between(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        for name in ("May", "June"):
            pl.DataFrame({"a": [1], "b": [2]}).write_excel(book, name)
    with pytest.raises(MclogError, match=r"several sheets \(May, June\)"):
        read_table(tmp_path / "t.xlsx")


@pytest.mark.parametrize("size", [12, 1 << 20])
@pytest.mark.parametrize(
    ("kind", "first", "last", "expected"),
    [
        ("label", "7", "007", ["7", "007"]),
        ("label", "7", "+7", ["7", "+7"]),
        ("label", "7", "7.0", [7, 7]),
        ("label", "7", "7.5", [7, 7.5]),
        ("label", "a", " a ", ["a", "a"]),
        ("id", "9007199254740993", "2.0", [2**53 + 1, 2]),
        ("number", "1.250", "0,5", [1250, 0.5]),
        ("number", "0.5", "1,250", [0.5, 1250]),
        ("number", "1", "0.5", [1, 0.5]),
        ("flag", "0", "yes", [False, True]),
        ("time", "1", "2.0", [1, 2]),
        ("time", "1", "2.5", [1, 2.5]),
        ("time", "2024-01-31 00:00:00", "1 Feb 2024", [datetime(2024, 1, 31), datetime(2024, 2, 1)]),
    ],
)
def test_a_late_cell_counts_as_much_as_an_early_one(tmp_path, monkeypatch, size, kind, first, last, expected):
    monkeypatch.setattr(lines, "BLOCK_BYTES", size)
    path = saved(tmp_path, "a;b\n" + f"{first};x\n" * 6 + f"{last};x\n")
    assert read_table(path, {"a": kind})["a"].to_list() == expected[:1] * 6 + expected[1:]


def test_a_short_row_and_a_long_one_do_not_cancel_out(tmp_path):
    with (
        open_source(saved(tmp_path, "a,b,c\n1,2,3\n1,2,3\n4,5\n6,7,8,9\n")) as source,
        pytest.raises(MclogError, match="row 3 has 2 cells"),
    ):
        source.select({"a": "number"})


def test_keys_and_fields_that_appear_late_in_json_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_BYTES", 64)
    records = [{"s": {"x": 1, "end": 0}}] * 12 + [{"s": {"x": 2, "end": 0, "y": "b"}, "end": True}]
    table = read_table(saved(tmp_path, "\n".join(map(json.dumps, records)), "t.jsonl"))
    assert table[[0, -1]].rows() == [
        ({"x": 1, "end": 0, "y": None}, None),
        ({"x": 2, "end": 0, "y": "b"}, True),
    ]


SALES = "day,offer,reward\n1,a,1.5\n2,b,2\n3,a,4\n"


@pytest.mark.parametrize(
    "row",
    [
        "Total,,7.5",
        "Grand Total,,7.5\n,,",
        ",Sum:,7.5",
        "Average,,2.5",
        "Total,,7.5\nMean,,2.5",
        "Summe,3,7.5",
        ",,7.5",
        "Total,-,7.5",
        "Sum of reward,n/a,7.5",
        "Total (3 rows),,7.5",
        "Σ,,7.5",
        "Subtotal,,7.5\n4,a,1\n5,b,1\nSubtotal,,2",
        "May Total,,7.5\n4,a,1\n5,b,1\nJune Total,,2",
        "Average,,2.5\nStd dev,,1.32",
    ],
)
def test_a_row_of_totals_is_not_data(tmp_path, row):
    path = saved(tmp_path, f"{SALES}{row}\n")
    with open_source(path) as source, pytest.raises(MclogError, match=r"t\.csv: row 4 .* sums up"):
        source.select({"reward": "number"})
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        for number, line in enumerate(path.read_text().splitlines()):
            sheet.write_row(number, 0, line.split(","))
    with pytest.raises(MclogError, match=r"t\.xlsx: row 4 .* sums up"):
        read_table(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    "row", ["4,average,3", "4,total,1\n5,total,8.5", "4,,2", "3,all,4", "4,subtotal,1", "4,total recall,2"]
)
def test_a_last_row_that_only_resembles_totals_is_data(tmp_path, row):
    assert len(read_table(saved(tmp_path, f"{SALES}{row}\n"))) == 4 + row.count("\n")


@pytest.mark.parametrize(
    ("kind", "cell"), [("id", "9.87654E+14"), ("id", "9,9E+18"), ("id", "9.87e+17"), ("label", "9.87654E+11")]
)
def test_long_numbers_that_a_spreadsheet_rounded_are_refused(tmp_path, kind, cell):
    path = saved(tmp_path, f"a;b\n12;1\n{cell};1\n")
    with pytest.raises(MclogError, match=r"column a, row 2: .* has been rounded"):
        read_table(path, {"a": kind})
    assert read_table(path, {"a": "number"})["a"][1] == float(cell.replace(",", "."))


def test_a_long_id_in_a_workbook_must_be_text(tmp_path):
    long = 987_654_321_098_765_432
    for name, cell in (("text", str(long)), ("number", float(long))):
        with xlsxwriter.Workbook(tmp_path / f"{name}.xlsx") as book:
            book.add_worksheet().write_column(0, 0, ["id", 1, cell])
    assert read_table(tmp_path / "text.xlsx", {"id": "id"})["id"].to_list() == [1, long]
    with pytest.raises(MclogError, match=r"row 2: .* has been rounded"):
        read_table(tmp_path / "number.xlsx", {"id": "id"})


@pytest.mark.parametrize(
    ("text", "hinted"), [("3 0 1\n4 1 0\n", True), ("a,go,0.5\nb,go,1\n", True), (CLEAN, False)]
)
def test_a_missing_header_is_recognised(tmp_path, text, hinted):
    with open_source(saved(tmp_path, text)) as source:
        assert ("no header" in header_hint(source.columns)) == hinted
