"""Tables as people save them, and the one that `predict` writes."""

import unicodedata

import pytest

import unifreeze as uf
from support.files import photo, read_csv
from unifreeze._cli._data import _csv
from unifreeze._cli._data._columns import Columns
from unifreeze._cli._data._table_examples import read_labelled

CLEAN = 'id,text,label\n1,"Good, very; good",sí\n2,"A\ncafé",no\n3,"Said ""no""",no\n4,fine,sí\n'
EXPECTED = {("Good, very; good", "sí"), ("A\ncafé", "no"), ('Said "no"', "no"), ("fine", "sí")}


def separated(by):
    return CLEAN.replace(",", by).replace(f"Good{by}", "Good,")


def read(folder, content, **columns):
    (path := folder / "t.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return read_labelled(path, Columns(**columns), None)


def rows_of(data):
    return {(example.content, example.label) for example in (*data.training, *data.held_out)}


SAME = {
    "clean": CLEAN,
    **{f"separated by {by!r}": separated(by) for by in (";", "\t", "|", ", ")},
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Excel's Unicode text": separated("\t").encode("utf-16"),
    "Windows": CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "title": 'Reviews, "2024", by shop, and day\nLabel,none\n\n' + CLEAN,
    "Excel's hint": "sep=;\n" + separated(";"),
    "empty rows": CLEAN.replace("\n3", "\n\n , ,\n3") + ",,\n\n",
    "headers": CLEAN.replace("text,label", " TEXT ,Class Name,"),
    "two joined": CLEAN.replace("\n3", "\nid,text,label\n3"),
    "spaces and accents": CLEAN.replace("fine,sí", unicodedata.normalize("NFD", "fine , sí ")),
    "no-break space": CLEAN.replace(" very", "\u00a0very"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_is_the_same_however_it_was_saved(tmp_path, name):
    data = read(tmp_path, SAME[name])
    assert rows_of(data) == EXPECTED and data.digest() == read(tmp_path, CLEAN).digest()


def test_a_tsv_may_leave_its_quotes_bare(tmp_path):
    data = read(tmp_path, 'sentence\tlabel\n"So" good\t10.0\n"open\t2\nb\t2\nc\t10\n')
    assert data.classes == ("2", "10")
    assert rows_of(data) == {('"So" good', "10"), ('"open', "2"), ("b", "2"), ("c", "10")}
    data = read(tmp_path, 'text\tlabel\n"a\tEU\nb"\tNA\nc\tNA\n')
    assert rows_of(data) == {('"a', "EU"), ('b"', "NA"), ("c", "NA")}


def test_other_columns_are_taken_by_name_and_empty_texts_noted(tmp_path):
    content = CLEAN.replace("text,label", "Free Text,Stars") + "5,,no\n"
    data = read(tmp_path, content, text="free_text", label="STARS")
    assert rows_of(data) == EXPECTED and data.notes[0].endswith("no text: rows 6.")


def test_a_column_may_say_which_rows_are_held_out(tmp_path):
    rows = "a,x,Train\nb,y,train\nc,x,dev\nd,y,dev\ne,x,test\n"
    data = read(tmp_path, "text,label,Split\n" + rows)
    assert [[e.content for e in part] for part in (data.training, data.held_out)] == [
        *(["a", "b"], ["c", "d"])
    ]
    assert '"dev" under "Split"' in data.notes[0] and data.notes[1].endswith('"test".')
    folds = read(tmp_path, "text,label,split\na,x,0\nb,y,0\nc,x,1\nd,y,1\n")
    assert len(rows_of(folds)) == 4 and '"split" is not used' in folds.notes[0]


def test_rows_between_stray_quotes_are_named(tmp_path):
    assert "several rows" not in str(read(tmp_path, CLEAN).notes)
    glued = read(tmp_path, CLEAN + '5,"Fine,sí\n6,bad,no\n7,it is 5",no\n')
    assert "several rows, in row 6." in glued.notes[0]


REFUSED = {
    "is empty": "",
    "nothing below": "text,label\n",
    'no column named "text". Its columns seem to be "id", "label"': "id,label\n1,a\n2,b\n",
    'no column named "label"': "a;b\n1;2\n",
    'several columns that may hold the texts: "review", "comment"': "review,comment,label\na,b,c\n",
    "no label in row 7": "Title\n" + CLEAN + "5,alone\n",
    '"no" in row 3, and "No." in row 6': CLEAN + "5,x,No.\n",
    "no label in rows 3, 4": "text,label\na,1\nb,NA\nc,#DIV/0!\nd,0\n",
    "Row 6 .* has 4 cells": CLEAN + "5,one, two,no\n",
    "read row 6 .* starts with a quote": CLEAN + '5,"open,no\n6,x,no\n',
    "Line 2 .* is not UTF-8": CLEAN.encode("cp1252"),
    "only the class a": "text,label\nx,a\ny,a\n",
    '"gone.png" in row 3, "" in row 4': "file,label\nhere.png,a\ngone.png,b\n,b\n",
    "both texts and images": "file,text,label\nhere.png,x,a\n",
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, words):
    photo("red").save(tmp_path / "here.png")
    with pytest.raises(uf.DataError, match=words):
        read(tmp_path, REFUSED[words])


def test_a_file_over_the_limit_is_not_read(tmp_path):
    with (huge := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(256 * 2**20 + 1)
    with pytest.raises(uf.DataError, match="over 256 MiB"):
        read_labelled(huge, Columns(), None)
    with pytest.raises(uf.PolicyError, match="larger than 4 MiB"):
        uf.Policy.load(huge)
    with pytest.raises(uf.DataError, match=r"row 6 .* 1,000,000 characters"):
        read(tmp_path, f"{CLEAN}5,{'x' * 1_000_001},no\n")


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "cp850", "utf-16-le", "UTF8"])
def test_an_encoding_may_be_named(tmp_path, encoding):
    assert rows_of(read(tmp_path, CLEAN.encode(encoding), encoding=encoding)) == EXPECTED


def test_a_wrong_encoding_is_named_with_its_line(tmp_path):
    late = b"text,label\n" + b"plain,a\n" * 5000 + b"caf\xe9,b\n"
    with pytest.raises(uf.DataError, match=r"Line 5002 .* not UTF-8.*--encoding"):
        read(tmp_path, late)
    for name, words in (("ansi-1", "no encoding"), ("hex", "no encoding"), ("utf-16", "UTF-16")):
        with pytest.raises(uf.DataError, match=words):
            read(tmp_path, CLEAN, encoding=name)


@pytest.mark.parametrize("mark", ["-1", "-1.0", ""])
def test_a_test_part_without_labels_is_passed_over(tmp_path, mark):
    rows = "text,label,split\na,0,train\nb,1,train\nc,0,train\nd,1,train\n"
    data = read(tmp_path, f"{rows}e,{mark},test\nf,{mark},test\n")
    assert data.digest() == read(tmp_path, rows).digest()
    assert data.notes == ["Passed over, as their label is -1 or missing: rows 6, 7."]


def test_a_row_of_totals_is_no_class(tmp_path):
    rows = "text,label\na,1\nb,2\nc,1\nd,2\n"
    assert read(tmp_path, rows + "Total,6\n").classes == ("1", "2")
    assert ("Total", "2") in rows_of(read(tmp_path, rows + "Total,2\n"))


def test_minus_one_is_a_class_where_it_trains(tmp_path):
    data = read(tmp_path, "text,label,split\na,-1,train\nb,1,train\nc,-1,test\n")
    assert data.classes == ("-1", "1") and [e.content for e in data.held_out] == ["c"]


def test_no_cell_that_is_written_is_a_formula(tmp_path):
    formulas = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", " =A1", "\t=A1", "\r=A1"]
    _csv.write_table(tmp_path / "t.csv", ["=x"], [[cell] for cell in (*formulas, "-1", "a=b")])
    cells = [row["'=x"] for row in read_csv(tmp_path / "t.csv")]
    assert cells == [*(f"'{formula}" for formula in formulas), "-1", "a=b"]


def test_what_is_written_fits_excel(tmp_path):
    _csv.write_table(path := tmp_path / "t.csv", ["größe"], [["-1e-05"], ["😀" * 20_000]])
    assert path.read_bytes().startswith(b'\xef\xbb\xbf"gr\xc3\xb6')
    number, long = (row["größe"] for row in read_csv(path))
    assert number == "-1e-05" and long == "😀" * 16_000 + "..."
