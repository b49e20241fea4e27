"""JSON Lines and Parquet give what the same CSV gives, and no large table exhausts memory."""

import io
import json
import sys
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import unifreeze as uf
from support.families import tiny_text_model
from support.files import (
    COLOURS,
    FIXTURES,
    cli,
    mlp,
    photo,
    photo_folder,
    read_csv,
    some_engine,
    tiny_resnet,
    write_csv,
)
from unifreeze._cli import _classifier
from unifreeze._cli._data import _lines, _table
from unifreeze._cli._data._columns import Columns
from unifreeze._cli._data._image_folders import read_folder
from unifreeze._cli._data._images import check_images, open_image
from unifreeze._cli._data._table_examples import read_labelled

ROWS = [("Good, very", "sí"), ("A\ncafé\u2028", "no"), ('Said "no" 😀', "no"), ("007", "sí")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
TEXTS = [text for text, _ in ROWS]
MOODS = {"label": {"_type": "ClassLabel", "names": ["sí", "unused", "no"]}}


def lines(records, **options):
    return "".join(f"{json.dumps(record, **options)}\n" for record in records)


def parquet(columns, features=None, **options):
    table = pa.table(columns)
    if features:
        about = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": about})
    pq.write_table(table, file := io.BytesIO(), **options)
    return file.getvalue()


def saved(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, content, **columns):
    return read_labelled(saved(path, content), Columns(**columns), None)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@contextmanager
def within(limit):
    """Asserts that Python and NumPy hold at most so many more bytes at any time."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


LABELS = [label for _, label in ROWS]
SAME = {
    "escaped.jsonl": lines(RECORDS),
    "unescaped.json": lines(RECORDS, ensure_ascii=False),
    "windows.NDJSON": lines(RECORDS).replace("\n", "\r\n\r\n").encode("utf-16"),
    "joined.jsonl": "\ufeff" + lines(RECORDS[:2]) + "{}\n\ufeff" + lines(RECORDS[2:]),
    "ragged.jsonl": lines({f"k{n}": {"a": [n]}, **r} for n, r in enumerate(RECORDS)),
    "plain.parquet": parquet({"text": TEXTS, "label": LABELS}, row_group_size=1),
    "named.parquet": parquet({"text": [*TEXTS, "x"], "label": [0, 2, 2, 0, -1]}, MOODS),
    "typed.parquet": parquet(
        {
            "at": pa.array([1, 2, 3, None], pa.timestamp("ns", "Europe/Paris")),
            "audio": [{"bytes": b"RIFF\xff", "path": "a.wav"}] * 4,
            "hash": [b"\xff\x00"] * 4,
            "Text": [text.encode() for text in TEXTS],
            "label": pa.array(LABELS).dictionary_encode(),
        },
        compression="zstd",
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_every_format_gives_what_the_csv_gives(tmp_path, name):
    expected = read_labelled(write_csv(tmp_path / "t.csv", ROWS), Columns(), None)
    assert read(tmp_path / name, SAME[name]).digest() == expected.digest()


def test_typed_values_become_the_cells_of_a_csv(tmp_path):
    record = {"n": 3, "x": 0.2, "yes": True, "nan": float("nan"), "none": None}
    record |= {"tags": ["a", "é"], "meta": {"by": "me"}}
    columns = {name: [value] for name, value in record.items()}
    columns |= {"x": pa.array([0.2], pa.float32()), "tags": [[0, 1]]}
    tags = {"tags": {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["a", "é"]}}}
    for name, content in (("t.jsonl", lines([record])), ("t.parquet", parquet(columns, tags))):
        table = Columns().read(saved(tmp_path / name, content), labelled=False)
        assert table.header == ["n", "x", "yes", "nan", "none", "tags", "meta.by"]
        assert table.rows == [(1, ["3", "0.2", "true", "", "", '["a", "é"]', "me"])]


def test_half_an_emoji_is_replaced(tmp_path):
    table = Columns().read(saved(tmp_path / "t.jsonl", r'{"text": "cut \ud83d"}'), labelled=False)
    assert table.rows[0].cells == ["cut \ufffd"]


def test_classes_keep_their_order_and_stay_apart(tmp_path):
    assert read(tmp_path / "t.parquet", SAME["named.parquet"]).classes == ("sí", "no")
    twins = {"label": {"_type": "ClassLabel", "names": ["crane", "crane"]}}
    data = read(tmp_path / "t.parquet", parquet({"text": TEXTS, "label": [0, 1, 1, 0]}, twins))
    assert data.classes == ("crane (0)", "crane (1)")


def test_shards_and_parts_in_a_folder_are_one_table(tmp_path):
    def shard(name, texts, labels):
        saved(tmp_path / "data" / name, parquet({"text": texts, "label": labels}, MOODS))

    shard("train-00000-of-00002.parquet", ["a", "b"], [0, 0])
    shard("train-00001-of-00002.parquet", ["c", "d"], [2, 2])
    shard("test-00000-of-00001.parquet", ["e", "f"], [-1, -1])
    data = read_folder(tmp_path, Columns(), None)
    assert {e.content for e in (*data.training, *data.held_out)} == set("abcd")
    shard("validation-00000-of-00001.parquet", ["g", "h"], [2, 0])
    data = read_folder(tmp_path, Columns(), None)
    assert [(e.content, e.label) for e in data.held_out] == [("g", "no"), ("h", "sí")]
    assert len(data.training) == 4 and "test-00000" in data.notes[1]


def test_images_as_datasets_saves_them_train_and_are_classified(tmp_path):
    """The fixture is `Dataset.to_parquet` of five `photo`s of each colour."""
    table = FIXTURES / "datasets-images.parquet"
    data = read_labelled(table, Columns(), None)
    assert data.classes == tuple(COLOURS)
    first = min((*data.training, *data.held_out), key=lambda example: int(example.place[4:]))
    np.testing.assert_array_equal(open_image(first.content, None), photo("red"))
    model = tiny_resnet(tmp_path / "model")
    options = "--engine", some_engine(), "--epochs", 1, "--out", tmp_path / "run"
    assert cli("finetune", "--model", model, "--data", table, *options).exit_code == 0
    (out := tmp_path / "out.csv").touch()
    assert cli("predict", tmp_path / "run", table, "--csv", out).exit_code == 0
    inside = read_csv(out)
    folders = [photo_folder(tmp_path / colour) / colour for colour in COLOURS]
    assert cli("predict", tmp_path / "run", *folders, "--csv", out).exit_code == 0
    assert [row["label"] for row in inside] == [colour for colour in COLOURS for _ in range(5)]
    assert [row["probability"] for row in inside] == [row["probability"] for row in read_csv(out)]


def test_images_in_a_table_do_not_stay_in_memory(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (100, 100, 3), "uint8")
    data = png(Image.fromarray(noise))
    path = saved(tmp_path / "t.parquet", parquet({"pic": [data] * 600, "label": [0, 1] * 300}))
    with within(600 * len(data) / 3):
        assert len(read_labelled(path, Columns(), None).training) == 480


def test_a_damaged_image_is_named_by_its_row(tmp_path):
    images = [{"bytes": data, "path": None} for data in (b"<html>", png(photo("red"))) * 2]
    content = parquet({"img": images, "label": [0, 0, 1, 1]}, {"img": {"_type": "Image"}})
    data = read(tmp_path / "t.parquet", content)
    with pytest.raises(uf.DataError, match=r"t\.parquet, row 3.*damaged"):
        check_images(example.content for example in (*data.training, *data.held_out))


PLAIN = SAME["plain.parquet"]
REFUSED = [
    ("jsonl", "", "is empty"),
    ("jsonl", json.dumps(RECORDS), "Line 1 .* a list.*lines=True"),
    ("jsonl", lines(RECORDS, indent=2), "line 1 .* one object to a line"),
    ("jsonl", lines(RECORDS)[:-9], "line 4"),
    ("jsonl", lines(RECORDS) + '{"text": "a", "text": "b"}', "line 5 .* twice"),
    ("jsonl", lines(RECORDS) + '\n{"text": "a", "label": null}', "no label in row 6"),
    ("jsonl", '{"a":' * 100_000, "line 1"),
    (
        "jsonl",
        lines(RECORDS[:2], ensure_ascii=False).replace("\u2028", "").encode("cp1252"),
        "UTF-8",
    ),
    ("parquet", "version https://git-lfs.github.com/spec/v1\n", "as Parquet"),
    ("parquet", PLAIN[:-20], "as Parquet"),
    ("parquet", PLAIN[:4] + b"\xff" * 60 + PLAIN[64:], "as Parquet"),
    ("parquet", parquet({"text": ["a"], "label": [3]}, MOODS), "label 3 in .* row 1 has no name"),
    ("parquet", parquet({"text": ["a"], "label": [0]}, {"label": 1}), "metadata is damaged"),
]


@pytest.mark.parametrize(("suffix", "content", "words"), REFUSED, ids=[row[2] for row in REFUSED])
def test_the_true_cause_is_named(tmp_path, suffix, content, words):
    with pytest.raises(uf.DataError, match=words):
        read(tmp_path / f"t.{suffix}", content)


def test_parquet_without_pyarrow_names_the_install(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "unifreeze._cli._data._parquet", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(uf.DataError, match='"parquet" extra, or run: pip install "pyarrow'):
        read(tmp_path / "t.parquet", PLAIN)


WIDE = ["text", "label", *map(str, range(20_000))]
LARGE = {
    "short rows.csv": (lambda: "text,label\n" + "a,b\n" * 10**6, "100 rows"),
    "short rows.jsonl": (lambda: '{"text": "a"}\n' * 10**6, "100 rows"),
    "short rows.parquet": (lambda: parquet({"text": np.zeros(10**6, "int8")}), "100 rows"),
    "empty rows.csv": (lambda: "text,label\n" + "\n" * 10**7, "1,000 lines"),
    "one line.csv": (lambda: "a," * 10**7, "characters in line 1"),
    "one line.jsonl": (lambda: "{" * 10**7, "characters in line 1"),
    "columns.csv": (lambda: ",".join(WIDE) + "\na,b\n" * 100, "10,000 columns"),
    "columns.jsonl": (lambda: lines([dict.fromkeys(WIDE[:10_001], 0)]), "10,000 columns"),
    "cells.csv": (lambda: ",".join(WIDE[:5000]) + "\na,b\n" * 100, "50,000 cells"),
    "new keys.jsonl": (
        lambda: lines({f"{n} {k}": 1 for k in range(50)} for n in range(99)),
        "cells",
    ),
    "packed.parquet": (lambda: parquet({"text": ["a" * 20_000] * 99}), "1 MiB of text"),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_table_is_refused_before_it_is_held(tmp_path, monkeypatch, name):
    for limit, value in (("MAX_ROWS", 100), ("MAX_CELLS", 50_000), ("MAX_BYTES", 2**20)):
        monkeypatch.setattr(_table, limit, value)
    monkeypatch.setattr(_lines, "_MAX_LINES", 1000)
    monkeypatch.setattr(_lines, "_MAX_LINE", 200_000)
    make, words = LARGE[name]
    path = saved(tmp_path / name, make())
    with within(5 * 2**20), pytest.raises(uf.DataError, match=f"{words}, the limit"):
        read_labelled(path, Columns(), None)


def test_a_rank_that_no_layer_can_use_is_refused():
    net = mlp(some_engine())
    with pytest.raises(uf.PolicyError, match="rank of 1,000,000,000"):
        uf.recipes.lora(net, uf.kind("linear"), rank=10**9)
    assert not any("lora" in value.path for value in net.parameters())


def test_predict_holds_no_probabilities_beyond_a_batch(tmp_path, monkeypatch):
    rows, classes = 2000, 500
    model = tiny_text_model(tmp_path / "model")
    table = write_csv(tmp_path / "t.csv", [("a day", f"c{n}") for n in range(classes)] * 2)
    options = "--engine", some_engine(), "--epochs", 1, "--out", tmp_path / "run"
    assert cli("finetune", "--model", model, "--data", table, *options).exit_code == 0
    monkeypatch.setattr(_classifier, "_AT_ONCE", 32 * classes)
    new = saved(tmp_path / "new.jsonl", '{"text": "a day é"}\n'.encode("cp1252") * rows)
    predict = "predict", tmp_path / "run", new, "--encoding", "cp1252", "--csv", tmp_path / "o.csv"
    with within(rows * classes * 4):
        assert cli(*predict).exit_code == 0
    assert [row["text"] for row in read_csv(tmp_path / "o.csv")] == ["a day é"] * rows
