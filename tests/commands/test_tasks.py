"""Pairs, regression and multi-label data, from `finetune` to transformers' pipeline."""

import json
import shlex

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import stats
from sklearn import metrics

import unifreeze as uf
from support.families import library, need_torch, tiny_text_model
from support.files import (
    COLOURS,
    cli,
    keep_heads_as_they_start,
    photo,
    read_csv,
    some_engine,
    tiny_resnet,
    write_csv,
)
from support.pages import tables_in
from unifreeze._cli._data._columns import Columns
from unifreeze._cli._report_sections import _confusion
from unifreeze._cli._tasks import MultiLabel, Regression
from unifreeze._html._page import save_page
from unifreeze.losses._binary import WeightedBinary

WORDS = "good", "bad", "dull"
HEADER = "text", "text_pair", "label", "split"
TASKS = "regression", "multi-label"


def label_for(task, words):
    if task == "regression":
        return 5000 + 300 * len(words) + 100 * ("good" in words)
    return ";".join(words) if task == "multi-label" else len(words) % 2


def pairs_for(task, path):
    """Rows whose label follows from the second text. The last 8 are held out."""
    rows = []
    for at in range(24):
        words = [word for bit, word in enumerate(WORDS) if at >> bit & 1]
        texts = "a " * (1 + at % 3) + "day", " ".join(["a", *words])
        rows.append((*texts, label_for(task, words), "train" if at < 16 else "val"))
    return write_csv(path, rows, HEADER)


def succeeds(*words):
    result = cli(*words)
    assert result.exit_code == 0, result.stderr
    return result


def as_json(*words):
    return json.loads(succeeds(*words, "--json").stdout)


def numbers_in(answers):
    """What `predict` says of each input, as the pipeline names it."""
    return [answer.get("probabilities") or {"label": answer["prediction"]} for answer in answers]


def assert_same(ours, theirs):
    said = [answer["prediction"] for answer in ours if "prediction" in answer]
    tolerance = 1e-4 * np.ptp(said) if said else 1e-5
    for own, answer in zip(numbers_in(ours), theirs, strict=True):
        assert own == pytest.approx({x["label"]: x["score"] for x in answer}, abs=tolerance)


def assert_pipeline_agrees(answers, folder):
    classify = library().pipeline("text-classification", str(folder), top_k=None)
    pairs = [{key: answer[key] for key in HEADER[:2]} for answer in answers]
    assert_same(answers, classify(pairs, truncation=True))


def regression_scores(true, said):
    return {
        "r2": metrics.r2_score(true, said),
        "rmse": metrics.mean_squared_error(true, said) ** 0.5,
        "mae": metrics.mean_absolute_error(true, said),
        "pearson": stats.pearsonr(true, said)[0],
        "spearman": stats.spearmanr(true, said)[0],
    }


def multi_label_scores(true, chances):
    had = true.any(0)
    return {
        "mean_average_precision": metrics.average_precision_score(true[:, had], chances[:, had]),
        "micro_f1": metrics.f1_score(true, chances > 0.5, average="micro"),
        "macro_f1": metrics.f1_score(true[:, had], chances[:, had] > 0.5, average="macro"),
        "exact_match": metrics.accuracy_score(true, chances > 0.5),
    }


def scores_of(task, answers, rows):
    if task == "regression":
        return regression_scores(
            [float(r["label"]) for r in rows], [a["prediction"] for a in answers]
        )
    true = np.array([[word in row["label"] for word in WORDS] for row in rows])
    chances = np.array([[answer["probabilities"][word] for word in WORDS] for answer in answers])
    return multi_label_scores(true, chances)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_text_model(
        tmp_path_factory.mktemp("bert"), initializer_range=0.3
    )  # so texts differ


@pytest.fixture
def photos(tmp_path):
    """Gives the options for a tiny ResNet on a table of images, with a task's labels."""

    def options(task):
        rows = []
        for at in range(30):
            colour = list(COLOURS)[at % 3]
            photo(colour, at).save(tmp_path / f"{at}.png")
            tags = f"{colour};warm" if colour == "red" else colour
            rows.append((f"{at}.png", COLOURS[colour][0] / 1e6 if task == "regression" else tags))
        table = write_csv(tmp_path / "t.csv", rows, ("image", "label"))
        return "--model", tiny_resnet(tmp_path / "model"), "--data", table, "--task", task

    return options


def test_the_scores_are_those_of_sklearn_and_scipy_also_with_ties():
    rng = np.random.default_rng(0)
    logits, y = rng.normal(size=(60, 4)).round(1), (rng.random((60, 4)) < [0.5, 0.2, 0.1, 0]) * 1.0
    scores = MultiLabel(tuple("abcd")).scores(logits, y)
    assert scores == pytest.approx(multi_label_scores(y, 1 / (1 + np.exp(-logits))))
    task = Regression(("price",), mean=50.0, scale=7.0)
    true = (50 + 7 * logits[:, 0] + rng.normal(size=60)).round()
    scores = task.scores(logits[:, :1], task.targets(true))
    assert scores == pytest.approx(regression_scores(true, 50 + 7 * logits[:, 0]), rel=1e-5)
    assert task.scores(np.zeros((60, 1)), task.targets(true))["pearson"] == 0


def test_the_weighted_loss_steps_as_torchs_does_also_from_zero(uf_engine):
    torch = need_torch()
    x, y = np.float32([[1, 2], [0, 0], [-90, 3]]), np.float32([[1, 0], [0, 1], [1, 1]])
    net = uf.build(uf.nn.Linear(2, 2, bias=False), engine=uf_engine)
    net["weight"].assign(np.float32([[1, 0], [0, 0]]))
    weight = torch.tensor(net["weight"].numpy(), requires_grad=True)
    loss = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3, 0.5]))
    expected = loss(torch.tensor(x) @ weight.T, torch.tensor(y))
    expected.backward()
    trainer = uf.Trainer(net, optimizer=uf.optim.SGD(0.1), loss=WeightedBinary([3, 0.5]))
    assert trainer.fit((x, y), batch_size=3)[0]["loss"] == pytest.approx(expected.item())
    np.testing.assert_allclose(net["weight"].numpy(), (weight - 0.1 * weight.grad).detach(), 1e-5)


@pytest.mark.parametrize("task", TASKS)
def test_pairs_get_the_scores_of_sklearn_and_the_pipelines_numbers(uf_engine, task, bert, tmp_path):
    table, run = pairs_for(task, tmp_path / "t.csv"), tmp_path / "run"
    inputs = "--model", bert, "--data", table, "--task", task, "--engine", uf_engine
    [row] = as_json("finetune", *inputs, "--epochs", 2, "--out", run)
    answers = as_json("predict", run, table, "--csv", tmp_path / "out.csv")
    written = read_csv(tmp_path / "out.csv")
    expected = scores_of(task, answers[16:], written[16:])
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    page = (run / uf_engine / "report.html").read_text(encoding="utf-8")
    assert all(f" {row[name]:.3f}" in page for name in expected)
    if task == "regression":
        said = [answer["prediction"] for answer in answers]
        assert [float(each["prediction"]) for each in written] == pytest.approx(said)
    else:
        said = [[w for w, p in answer["probabilities"].items() if p > 0.5] for answer in answers]
        assert [each["labels"] for each in written] == list(map("; ".join, said))
    succeeds("export", run, tmp_path / "out")
    assert_pipeline_agrees(answers, tmp_path / "out")


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_pairs_are_cut_and_typed_as_the_models_own_tokenizer_does(family, tmp_path):
    model, run = tiny_text_model(tmp_path / "model", family), tmp_path / "run"
    inputs = "--model", model, "--data", pairs_for("classes", tmp_path / "t.csv"), "--epochs", 1
    succeeds("finetune", *inputs, "--engine", "torch", "--max-length", 12, "--out", run)
    pairs = [("good", "bad day"), ("dull " * 20, "a " * 30), ("", "day"), ("day", "")]
    typed = [word for one, other in pairs for word in ("--text", one, "--text-pair", other)]
    succeeds("export", run, tmp_path / "out")
    assert_pipeline_agrees(as_json("predict", run, *typed), tmp_path / "out")
    own, exported = map(library().AutoTokenizer.from_pretrained, (model, tmp_path / "out"))
    tokens = exported(*pairs[1], truncation=True)
    assert ("token_type_ids" in tokens) == (family == "bert")
    assert dict(tokens).items() <= dict(own(*pairs[1], truncation=True, max_length=12)).items()
    assert "a --text-pair" in cli("predict", run, "--text", "good").stderr
    alone = write_csv(tmp_path / "alone.csv", [("good", 1)])
    assert "--pair-column" in cli("predict", run, alone).stderr


@pytest.mark.parametrize("task", TASKS)
def test_images_are_learnt_searched_and_exported(task, photos, tmp_path):
    run, ranking = tmp_path / "run", {"regression": "r2"}.get(task, "mean_average_precision")
    tried = "--last", 0, "--lr", 0.1, "--epochs", 2, "--engine", some_engine()
    found = succeeds("search", *photos(task), *tried, "--out", run, "--json")
    assert json.loads(found.stdout)["best"]["score"] > 0.8
    [row] = as_json(*shlex.split(found.stderr.splitlines()[-1])[1:], "--patience", 1)
    logged = read_csv(run / some_engine() / "metrics.csv")
    best = max(float(each[f"val_{ranking}"]) for each in logged if each["val_loss"])
    assert row[ranking] == pytest.approx(best, rel=1e-5) and best > 0.8
    files = [str(tmp_path / f"{at}.png") for at in range(3)]
    succeeds("export", run, tmp_path / "out")
    classify = library().pipeline("image-classification", str(tmp_path / "out"))
    # In transformers 5.2, this pipeline gives a regression a sigmoid.
    kind, function = ("regression", "none") if task == "regression" else ("multi_label", "sigmoid")
    assert classify.model.config.problem_type.startswith(kind)
    assert_same(as_json("predict", run, *files), classify(files, function_to_apply=function))
    assert len(succeeds("predict", run, *files).stdout.splitlines()) == 2 + len(files)


@pytest.mark.parametrize("task", TASKS)
def test_a_resumed_run_keeps_its_task(task, photos, tmp_path):
    *inputs, _, _ = options = photos(task)
    more = "--engine", some_engine(), *(["--balance"] if task == "multi-label" else []), "--out"
    succeeds("finetune", *options, "--epochs", 2, *more, tmp_path / "whole")
    succeeds("finetune", *options, "--epochs", 1, *more, tmp_path / "run")
    again = "finetune", *inputs, "--epochs", 2, "--resume", *more, tmp_path / "run"
    assert "another --task" in cli(*again, "--task", "classes").stderr
    succeeds(*again)
    assert cli("diff", tmp_path / "whole", tmp_path / "run").stdout.startswith("0 values")


def test_a_run_that_read_one_text_and_took_numbers_for_classes_resumes(bert, tmp_path, monkeypatch):
    rows = [("good", "a day", n / 5) for n in range(26)] * 2
    inputs = "--model", bert, "--data", write_csv(tmp_path / "t.csv", rows, HEADER[:3])
    inputs += "--engine", "torch", "--out", tmp_path / "run"
    assert "--task regression" in cli("finetune", *inputs).stderr
    with monkeypatch.context() as patch:  # as release 0.2 read the table
        patch.setattr(Columns, "second", lambda *_: None)
        succeeds("finetune", *inputs, "--task", "classes", "--epochs", 1)
    assert "resuming after" in succeeds("finetune", *inputs, "--resume", "--epochs", 2).stderr
    assert '"text_pair" is not used' in succeeds("predict", tmp_path / "run", inputs[3]).stderr


def test_a_regression_head_keeps_its_units_wherever_it_goes(bert, tmp_path, monkeypatch):
    table, run = pairs_for("regression", tmp_path / "t.csv"), tmp_path / "run"
    options = "--task", "regression", "--engine", "torch", "--epochs", 1, "--data"
    succeeds("finetune", "--model", bert, *options, table, "--lora", 1, "--out", run)
    answers = as_json("predict", run, table)
    assert all(4000 < answer["prediction"] < 7000 for answer in answers)
    uf.load(run, engine="torch").export(tmp_path / "python")
    succeeds("export", run, tmp_path / "out")
    succeeds("export", run, tmp_path / "adapter", "--format", "peft")
    bias = load_file(tmp_path / "out/model.safetensors")["classifier.bias"]
    adapter = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert adapter["base_model.model.classifier.bias"] == bias
    assert load_file(tmp_path / "python/model.safetensors")["classifier.bias"] == bias
    assert json.loads((tmp_path / "python/config.json").read_text())["problem_type"] == "regression"
    state = run / "torch/trainer.safetensors"
    assert "standardised" in cli("export", state, tmp_path / "state").stderr
    other = write_csv(tmp_path / "other.csv", [("a", "day", n) for n in range(10)], HEADER[:3])
    keep_heads_as_they_start(monkeypatch)
    for at, model in enumerate((run, state, tmp_path / "out")):
        on = tmp_path / f"on{at}"
        succeeds("finetune", "--model", model, *options, other, "--lr", 1e-20, "--out", on)
        after = numbers_in(as_json("predict", on, table))
        assert after == [pytest.approx(each, rel=1e-5) for each in numbers_in(answers)]


def test_balance_weights_each_labels_examples_as_much_as_the_others(photos, tmp_path):
    options = photos("multi-label")
    rows = [
        (*row.values(), "train" if at < 24 else "val")
        for at, row in enumerate(read_csv(options[3]))
    ]
    write_csv(options[3], rows, ("image", "label", "split"))
    succeeds(
        "finetune",
        *options,
        "--balance",
        "--epochs",
        1,
        "--engine",
        some_engine(),
        "--out",
        tmp_path,
    )
    answers = as_json("predict", tmp_path / some_engine(), options[3])[24:]
    cells = [
        (n in row[1], p)
        for row, a in zip(rows[24:], answers, strict=True)
        for n, p in a["probabilities"].items()
    ]
    expected = np.mean([-2 * np.log(p) if true else -np.log(1 - p) for true, p in cells])
    logged = read_csv(tmp_path / some_engine() / "metrics.csv")[-1]["val_loss"]
    assert float(logged) == pytest.approx(expected, rel=1e-4)


def test_options_that_do_not_fit_the_task_are_refused(photos, tmp_path):
    options = photos("regression")
    assert "regression has none" in cli("finetune", *options, "--balance").stderr
    assert "one image at a time" in cli("finetune", *options, "--pair-column", "label").stderr
    assert "needs a table" in cli("finetune", *options[:2], "--task", "multi-label").stderr


def test_the_matrix_of_many_classes_counts_every_example_of_its_rows(tmp_path):
    rng, names = np.random.default_rng(0), [f"a_long_name_of_a_class_{n}" for n in range(77)]
    y = rng.integers(77, size=900)
    guesses = np.where(rng.random(900) < 0.7, y, rng.integers(77, size=900))
    save_page(tmp_path / "page.html", "", *_confusion(names, y, guesses))
    (heads, *rows), (_, commonest, *_) = tables_in(tmp_path / "page.html")
    expected = metrics.confusion_matrix(y, guesses)
    shown = [names.index(name) for name in heads[1:-1]]
    counts = np.array([[int(cell or 0) for cell in row[1:]] for row in rows])
    assert len(shown) == 25 and 'class="matrix upright"' in (tmp_path / "page.html").read_text(
        "utf-8"
    )
    np.testing.assert_array_equal(counts[:, :-1], expected[np.ix_(shown, shown)])
    np.testing.assert_array_equal(counts.sum(1), expected[shown].sum(1))
    np.fill_diagonal(expected, 0)
    assert expected[tuple(map(names.index, commonest[:2]))] == int(commonest[2]) == expected.max()
