"""Which job a table asks for: its columns, and its labels as classes, numbers or sets."""

import pytest

import unifreeze as uf
from support.files import write_csv
from unifreeze._cli._data._columns import Columns
from unifreeze._cli._data._table_examples import read_labelled

STEPS = [f"{n / 5:.1f}" for n in range(26)] * 2
JOINED = [f"{a};{b}" for a in "abcde" for b in "vwxyz"] * 2


def read(folder, labels, **options):
    rows = [(f"text {at}", label) for at, label in enumerate(labels)]
    return read_labelled(write_csv(folder / "t.csv", rows), Columns(**options), None)


def labels_of(data):
    examples = sorted((*data.training, *data.held_out), key=lambda e: int(e.content.split()[1]))
    return [example.label for example in examples]


def with_header(folder, header, **options):
    names = header.split(",")
    rows = [[*(f"{name} {at}" for name in names[:-1]), at % 2] for at in range(10)]
    return read_labelled(write_csv(folder / "t.csv", rows, names), Columns(**options), None)


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (STEPS, "regression"),
        ([label.replace(".", ",") for label in STEPS], "regression"),
        ([f"-{n}e-3" for n in range(1, 26)] * 2, "regression"),
        (JOINED, "multi-label"),
        ([label.replace(";", "|") for label in JOINED], "multi-label"),
        ([label.replace(";", ", ") for label in JOINED], "multi-label"),
        ([str(label.split(";")) for label in JOINED], "multi-label"),
    ],
)
def test_labels_that_look_like_another_task_need_the_option(tmp_path, labels, task):
    with pytest.raises(uf.DataError, match=f"pass --task {task}.*pass --task classes"):
        read(tmp_path, labels)
    assert read(tmp_path, labels, task=task).task.name == task
    assert len(read(tmp_path, labels, task="classes").classes) == len(set(labels))


@pytest.mark.parametrize(
    ("labels", "hint"),
    [
        ([1, 2, 3, 4, 5], None),
        ([0.5, 1, 1.5, 2], "regression"),
        (range(77), "regression"),
        (["a;b", "a", "b"], "multi-label"),
        ([*(f"class {n}" for n in range(30)), "Home, Garden"], None),
    ],
)
def test_stars_and_the_like_stay_classes(tmp_path, labels, hint):
    data = read(tmp_path, [*labels] * 2)
    assert data.task.name == "classes" and len(data.classes) == len(labels)
    assert [f"--task {hint}" in note for note in data.notes] == ([True] if hint else [])


@pytest.mark.parametrize(
    "cells",
    [
        ("a;b c", "b c", ""),
        ("b c | a | a", "b c|", "NaN"),
        ("a, b c", "b c", ""),
        ('["a", "b c"]', '["b c"]', "[]"),
        ("['a', 'b c']", "['b c']", ""),
        ("['a' 'b c']", "['b c']", "[]"),
        ("[a, b c]", '["b c"]', "[]"),
    ],
)
def test_several_labels_are_read_however_they_are_listed(tmp_path, cells):
    data = read(tmp_path, cells * 3, task="multi-label")
    assert labels_of(data) == [("a", "b c"), ("b c",), ()] * 3
    assert data.labels(data.held_out).sum(0).tolist() == [1, 2]
    assert "3 of 9 rows have no label" in data.notes[-1]


@pytest.mark.parametrize(
    "cells", [("[0, 2]", "[2]"), ("0 2", "2.0"), ("[1, 0, 1]", "[0, 0, 1]"), ("1;0;1", "0;0;1")]
)
def test_labels_may_be_numbers_or_marks(tmp_path, cells):
    assert labels_of(read(tmp_path, cells * 2, task="multi-label")) == [("0", "2"), ("2",)] * 2


def test_each_label_may_have_a_column_of_its_own(tmp_path):
    rows = [(at, f"text {at}", at % 2, at % 3 == 0, 0) for at in range(12)]
    table = write_csv(tmp_path / "t.csv", rows, ("id", "text", "odd", "third", "never"))
    data = read_labelled(table, Columns(task="multi-label"), None)
    assert labels_of(data) == [("third",), ("odd",), (), ("odd", "third"), (), ("odd",)] * 2
    assert data.notes[-1] == 'These columns are not used: "id", "never".'


def test_more_labels_than_memory_holds_are_refused(tmp_path):
    labels = [";".join(f"w{row // 2}.{n}" for n in range(20)) for row in range(4000)]
    with pytest.raises(uf.DataError, match="40,000 labels for 4,000 rows"):
        read(tmp_path, labels, task="multi-label")


def test_numbers_train_standardised_by_the_training_part(tmp_path):
    data = read(tmp_path, ["1,5", "\u22122", "+3e2", ",25", "7"] * 2, task="regression")
    assert labels_of(data) == [1.5, -2, 300, 0.25, 7] * 2
    y = data.labels(data.training)
    assert (y.shape, y.mean(), y.std()) == ((8, 1), pytest.approx(0, abs=1e-6), pytest.approx(1))


@pytest.mark.parametrize(
    ("task", "labels", "words"),
    [
        ("regression", [1, 2, "good", 4], '"good" under "label" in row 4'),
        ("regression", [1.5, "inf", 2], '"inf" under "label" in row 3'),
        ("regression", [1.5, "1e400", 2], '"1e400" under "label" in row 3'),
        ("regression", [1.5, "", 2], "no label in row 3"),
        ("regression", ["1,200", "950", "12,000"], "may mark thousands"),
        ("regression", ["1.200,5", "9,5"], "may mark thousands"),
        ("regression", [3] * 10, "training rows .* do not differ"),
        ("regression", [1, 2, 3], "held-out rows .* do not differ"),
        ("multi-label", ["a", "", "a", ""], "too few labels"),
        ("multi-label", ["a;b", "A;b"], '"a" in row 2, and "A" in row 3'),
        (None, ["a;b", "", "b"], "no label in row 3.*--task multi-label"),
    ],
)
def test_labels_that_do_not_fit_the_task_are_named(tmp_path, task, labels, words):
    with pytest.raises(uf.DataError, match=words):
        read(tmp_path, labels, task=task)


@pytest.mark.parametrize(
    ("header", "options", "texts"),
    [
        ("text,text_pair,label", {}, ("text", "text_pair")),
        ("Sentence 2,Sentence 1,score", {}, ("Sentence 1", "Sentence 2")),
        ("premise,hypothesis,label", {}, ("premise", "hypothesis")),
        ("question1,question2,label", {}, ("question1", "question2")),
        ("question,comment,label", {"pair": "comment"}, ("question", "comment")),
        ("a,b,label", {"text": "b", "pair": "a"}, ("b", "a")),
    ],
)
def test_a_second_text_is_found_by_its_name(tmp_path, header, options, texts):
    data = with_header(tmp_path, header, **options)
    examples = *data.training, *data.held_out
    assert {e.content for e in examples} == {tuple(f"{t} {n}" for t in texts) for n in range(10)}
    assert not data.notes


@pytest.mark.parametrize(
    ("header", "options", "unused"),
    [
        ("text,answer,source,label", {}, '"answer", "source"'),
        ("text,text_pair,label", {"text": "text"}, '"text_pair"'),
        ("text,premise,hypothesis,label", {}, '"premise", "hypothesis"'),
    ],
)
def test_columns_that_are_not_used_are_named(tmp_path, header, options, unused):
    data = with_header(tmp_path, header, **options)
    assert not data.paired and data.notes == [
        f"These columns are not used: {unused}. To read one as a second text, pass --pair-column."
    ]


@pytest.mark.parametrize(
    ("pair", "words"),
    [("b", "both texts\\."), ("label", "both texts and labels"), ("c", "with --pair-column")],
)
def test_a_wrong_second_column_is_refused(tmp_path, pair, words):
    with pytest.raises(uf.DataError, match=words):
        with_header(tmp_path, "a,b,label", text="b", pair=pair)


@pytest.mark.parametrize(
    ("offset", "unit", "fix"),
    [(1.7e9, 1, "Subtract 17000000"), (52.52, 1e-7, "Subtract 52.52"), (0, 1e-49, "smaller unit")],
)
def test_numbers_that_float32_cannot_tell_apart_are_refused(tmp_path, offset, unit, fix):
    with pytest.raises(uf.DataError, match=f"float32.*{fix}"):
        read(tmp_path, [offset + n * unit for n in range(20)], task="regression")


def test_infinity_among_whole_numbers_is_named(tmp_path):
    with pytest.raises(uf.DataError, match='"inf" under "label" in row 4'):
        read(tmp_path, [1, 2, "inf"], task="regression")


def test_a_regression_passes_over_minus_one_only_as_a_whole_part(tmp_path):
    parts = {"train": (0, 1, 2), "val": (-1, 1), "test": (-1, -1)}
    rows = [("a", n, part) for part, numbers in parts.items() for n in numbers]
    path = write_csv(tmp_path / "t.csv", rows, ("text", "label", "split"))
    data = read_labelled(path, Columns(task="regression"), None)
    assert [example.label for example in data.held_out] == [-1, 1]
    assert data.notes[0].endswith("-1 or missing: rows 7, 8.")


def test_a_column_of_marks_may_have_any_name_but_no_gap_among_zeros(tmp_path):
    def marked(rows):
        path = write_csv(tmp_path / "t.csv", rows, ("text", "toxic", "target", "rude"))
        return read_labelled(path, Columns(task="multi-label"), None)

    rows = [("a", n % 2, n // 2 % 2, n // 4 % 2 or "") for n in range(24)]
    assert marked(rows).classes == ("rude", "target", "toxic")
    with pytest.raises(uf.DataError, match='nothing under "toxic" in row 2'):
        marked([("a", "", 1, 1), *rows])
