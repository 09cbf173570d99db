import gzip
import io
import zipfile
from datetime import date, datetime

import numpy as np
import openpyxl
import pytest

from utils import tables
from utils.cli import InputError
from utils.tables import Table, read_table, write_table
from utils.times import read_times

CLEAN = "patient_id,site,hours\n007,Zürich €,1.5\n7,São Paulo,20\nNA,Köln,0.25\n"
HEADER, *ROWS = CLEAN.splitlines()


def make_zip(members):
    with zipfile.ZipFile(raw := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return raw.getvalue()


def format_r_table(separator):
    lines = [['"patient_id"', '"site"', '"hours"']]
    for number, (patient, site, hours) in enumerate(row.split(",") for row in ROWS):
        lines.append([f'"{number + 1}"', f'"{patient}"', f'"{site}"', hours])
    return "\n".join(map(separator.join, lines)).encode()


VARIANTS = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "semicolons": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "tabs": CLEAN.replace(",", "\t").encode(),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "title rows": f"Export, March\n\n{CLEAN}".encode(),
    "empty rows": CLEAN.replace("\n", "\n,,\n\n").encode(),
    "header case": CLEAN.replace("patient_id,site", "Patient ID , SITE").encode(),
    "decomposed accents": CLEAN.replace("ü", "u\u0308").encode(),
    "invisible characters": CLEAN.replace("007", "\ufeff007\0").encode(),
    "R, with spaces": format_r_table(" "),
    "R, with commas": format_r_table(","),
    "R, with tabs and no quotes": format_r_table("\t").replace(b'"', b""),
    "a separator after each row": "\n".join([HEADER, *(f"{row}," for row in ROWS)]).replace(",", "\t").encode(),
    "rows with only an id": "\n".join([HEADER, "007,,", *ROWS, "12,NULL,NULL"]).encode(),
    "REDCap": "\n".join(
        [f"{HEADER},redcap_event_name,base_complete", "007,,,baseline,2", *(f"{row},," for row in ROWS)]
    ).encode(),
    "sqlcmd": "\n".join([HEADER, "----------,----,-----", *ROWS, "", "(3 rows affected)"]).encode(),
    "psql": "\n".join([HEADER, "-----+----+-----", *ROWS, "(3 rows)"]).replace(",", " | ").encode(),
    "zip": make_zip({"export/t.csv": CLEAN, "__MACOSX/._t.csv": "x"}),
    "pandas index": "\n".join([f",{HEADER}", *(f"{i},{row}" for i, row in enumerate(ROWS))]).encode(),
    "repeated header": (CLEAN + CLEAN.splitlines()[0]).encode(),
}


def make_table(*cells):
    return Table("t.csv", {"x": list(cells)}, range(2, 2 + len(cells)))


def assert_clean(path):
    table = read_table(path, ["patient_id", "hours"])
    assert table.read_ids("patient_id") == ["007", "7", "NA"]
    assert table["site"] == ["Zürich €", "São Paulo", "Köln"]
    assert table.read_numbers("hours").tolist() == [1.5, 20, 0.25]


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_read_as_the_clean_file(variant, tmp_path):
    (tmp_path / "t").write_bytes(VARIANTS[variant])
    assert_clean(tmp_path / "t")


def test_rare_utf8_characters_are_decoded_as_utf8(tmp_path):
    rows = "".join(f"{i},2020-04-23 14:00:00,no,discharged,65\n" for i in range(3))
    text = f"patient_id,icu,intubation,status,weight\n007,2020-03-16 10:00:00,yes,攫镰怖勒攫镰怖勒,71.5\n{rows}"
    (tmp_path / "t").write_text(text, encoding="utf-8")
    assert read_table(tmp_path / "t", ["status"])["status"][0] == "攫镰怖勒攫镰怖勒"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_unicode_without_a_byte_order_mark(tmp_path, encoding):
    (tmp_path / "t").write_bytes("patient_id,site\r\nŁukasz,Köln\r\n张三,x\r\n".encode(encoding))
    assert read_table(tmp_path / "t", ["patient_id"]).columns == {
        "patient_id": ["Łukasz", "张三"],
        "site": ["Köln", "x"],
    }


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def test_xlsx_formula_needs_a_stored_value(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", export=[["patient_id", "icu"], ["A", "=DATE(2020,3,15)"]])
    with pytest.raises(InputError, match="sheet 'export': the formula in B2 has no value"):
        read_table(path, ["patient_id"])

    with zipfile.ZipFile(path) as archive:  # as Excel stores a formula whose result is empty text
        members = {name: archive.read(name).replace(b'<c r="B2"', b'<c r="B2" t="str"') for name in archive.namelist()}
    path.write_bytes(make_zip(members))
    assert read_table(path, ["patient_id"])["icu"] == [""]


def test_xlsx_table_on_two_sheets_is_rejected(tmp_path):
    march, labs = [["patient_id", "event"], ["A", "icu"]], [["patient_id", "crp"], ["A", "=1+1"]]
    assert len(read_table(write_workbook(tmp_path / "t.xlsx", march=march, labs=labs), ["patient_id"])) == 1
    write_workbook(tmp_path / "t.xlsx", march=march, labs=labs, april=[["Event", "Patient ID"], ["icu", "B"]])
    with pytest.raises(InputError, match="sheets 'march' and 'april'"):
        read_table(tmp_path / "t.xlsx", ["patient_id", "event"])


def test_xlsx(tmp_path):
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet()  # after an empty one
    sheet.append(["Export"])
    sheet.append(["Patient ID", "site", "hours", "time"])
    sheet.append([7, "Zürich €", 1.5, date(2020, 4, 3)])
    sheet.append([7, "São Paulo", 20, datetime(2020, 4, 3)])
    sheet.append(["NA", "Köln", 0.25, datetime(2020, 4, 3, 8, 30)])
    sheet["A3"].number_format = "000"
    workbook.save(tmp_path / "t.xlsx")
    assert_clean(tmp_path / "t.xlsx")
    assert read_times(read_table(tmp_path / "t.xlsx", ["time"])).date_only.tolist() == [True, True, False]


@pytest.mark.parametrize(
    "raw, message",
    [
        (b"", "empty"),
        (b"score\n0.5\n", "no column patient_id; the closest row has: 'score'"),
        (b"patient,hours\n1,2\n", "no column patient_id; .*patient, hours"),
        (b"patient_id,Patient ID\n1,2\n", "two columns"),
        (b"patient_id,age,icu\nA,61,\nB,48\n", "line 3: 2 cells, but the header has 3"),
        (b"path,patient_id,\na,1,note,more\n", "line 2: more cells"),
        (b"patient_id\n\x81\x8d\n", "not text in a known encoding"),
        (b"patient_id,hours\n1,2,5\n", "line 2: more cells"),
        (b'patient_id,note\n1,"open\n2,b\n3,c\n', "quote"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged"),
        (b"PK\x03\x04 not a workbook", "damaged"),
        (b"patient_id\thours\n1\t2\t5\n2\t3\n", "line 3: the first row has more cells"),
        (make_zip({"a.csv": CLEAN, "b.csv": CLEAN}), "one table"),
        pytest.param(b"patient_id,note\n1," + b"x" * 10**7, "line 2: .* limit of 131,072", id="long cell"),
        pytest.param(gzip.compress(b"\n" * 11 * 10**6, mtime=0), "limit of 10,000,000 lines", id="many lines"),
        (b"\xd0\xcf\x11\xe0", "save it as xlsx"),
    ],
)
def test_invalid_table_error_names_the_cause(raw, message, tmp_path):
    (tmp_path / "t").write_bytes(raw)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "t", ["patient_id"])


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda raw: make_zip({"t.csv": raw})])
def test_the_size_limit_is_on_the_unpacked_table(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 10**6)
    (tmp_path / "t").write_bytes(pack(b"patient_id\n" + b"1\n" * 10**6))
    with pytest.raises(InputError, match="limit of 1 MB"):
        read_table(tmp_path / "t", ["patient_id"])


def test_xlsx_with_trailing_empty_cells_or_truncated_xml(tmp_path):
    workbook = openpyxl.Workbook()
    for line, row in enumerate(CLEAN.splitlines(), 1):
        workbook.active.append(row.split(","))
        workbook.active[f"XFD{line}"].number_format = "0.0"
    workbook.save(tmp_path / "t.xlsx")
    assert_clean(tmp_path / "t.xlsx")

    with zipfile.ZipFile(tmp_path / "t.xlsx") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["xl/worksheets/sheet1.xml"] = members["xl/worksheets/sheet1.xml"][:-250]
    (tmp_path / "cut.xlsx").write_bytes(make_zip(members))
    with pytest.raises(InputError, match="damaged"):
        read_table(tmp_path / "cut.xlsx", ["patient_id"])


def test_r_leaves_the_space_in_a_time_unquoted(tmp_path):
    (tmp_path / "t").write_text('"patient_id" "time" "age"\n"1" "007" 2020-03-14 08:30:00 61\n')
    expected = {"patient_id": ["007"], "time": ["2020-03-14 08:30:00"], "age": ["61"]}
    assert read_table(tmp_path / "t", ["patient_id"]).columns == expected


def test_renamed_column_displaces_existing_column(tmp_path):
    (tmp_path / "t").write_text("Export\nPatient ID,MRN\n1,007\n")
    table = read_table(tmp_path / "t", ["patient_id"], [("patient_id", "mrn"), ("path", "file")])
    assert table.columns == {"original_patient_id": ["1"], "patient_id": ["007"]}
    assert table.renamed == [("patient_id", "mrn")]


@pytest.mark.parametrize("text", ["path,patient_id,\na,1,note\nb,2,\nc,3", "path,,patient_id\na,note,1\nb,,2\nc,,3"])
def test_an_unnamed_column_is_ignored_and_counted(tmp_path, capsys, text):
    (tmp_path / "t").write_text(text)
    assert read_table(tmp_path / "t", ["path"]).columns == {"path": list("abc"), "patient_id": list("123")}
    assert "has no name, so its 1 values are ignored" in capsys.readouterr().out


def test_a_repeated_name_is_rejected_only_where_it_is_used(tmp_path):
    (tmp_path / "t").write_text("path,Notes,Notes,Patient ID,PatientID\na,x,y,1,2\n")
    table = read_table(tmp_path / "t", ["path"])
    assert table["path"] == ["a"]
    with pytest.raises(InputError, match="two columns are named 'Notes' and 'Notes'"):
        table.filter_rows([True])["notes"]
    with pytest.raises(InputError, match="two columns, 'Patient ID' and 'PatientID'"):
        read_table(tmp_path / "t", ["patient_id"])
    with pytest.raises(InputError, match="two columns, 'Notes' and 'Notes'"):
        read_table(tmp_path / "t", ["path"], [("view", "Notes")])
    assert read_table(tmp_path / "t", ["patient_id"], [("patient_id", "PatientID")])["patient_id"] == ["2"]


def test_labels():
    cells = ["1.0", "Y", "yes", "TRUE", "1", "0", "No", "", "NA"]
    np.testing.assert_array_equal(make_table(*cells).read_flags("x"), [1, 1, 1, 1, 1, 0, 0, np.nan, np.nan])
    for invalid in ("0.7", "2", "-1", "maybe"):
        with pytest.raises(InputError, match=f"line 3: x '{invalid}'"):
            make_table("1", invalid).read_flags("x")


@pytest.mark.parametrize("cells", [("1,234", "5"), ("1,5", "1.234")])
def test_a_comma_that_may_group_thousands_is_rejected(cells):
    with pytest.raises(InputError, match="thousands"):
        make_table(*cells).read_numbers("x")


def test_ids_that_a_spreadsheet_rounded_or_that_repeat_are_rejected():
    with pytest.raises(InputError, match="rounded"):
        make_table("1.23457E+11").read_ids("x")
    with pytest.raises(InputError, match="line 3: .*limit of 1,000 characters"):
        make_table("a", "b" * 12_000).read_ids("x")
    with pytest.raises(InputError, match="line 4: x 'a' is a duplicate"):
        make_table("a", "b", "a").read_ids("x", unique=True)


def test_text_stays_text(tmp_path):
    ids = ["=1+1", "@cmd", "+a", "-a", "'=b", "'c", "-5", 'say "x", y', "two\nlines"]
    write_table(tmp_path / "t.csv", {"id": ids, "=x": np.full(len(ids), 0.1 + 0.2)})
    assert (tmp_path / "t.csv").read_text().startswith("id,'=x\n'=1+1,0.30000000000000004\n'@cmd")
    assert read_table(tmp_path / "t.csv", ["id"])["id"] == ids
