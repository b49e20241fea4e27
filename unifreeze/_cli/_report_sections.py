"""The parts of report.html that depend on the task: how a model did on the held-out examples."""

import io
from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from unifreeze._cli._data._examples import DataSet
from unifreeze._cli._data._images import Images
from unifreeze._cli._job import Job
from unifreeze._cli._tasks import (
    Answers,
    Logits,
    MultiLabel,
    Regression,
    Targets,
    average_precision,
    figure,
)
from unifreeze._html._charts import agreement_chart
from unifreeze._html._elements import Content, breakable, image, matrix, paragraph, section, table

_MATRIX_CLASSES = 25  # more would not fit on a screen
_POINTS = 1000  # in a chart
_MISTAKES = 20
_THUMBNAIL = 96  # pixels
_EXCERPT = 400  # characters


def baseline(data: DataSet, y: Targets) -> str:
    """A sentence on what a model would score that never looks at its input."""
    task = data.task
    if isinstance(task, Regression):
        error = task.scores(np.zeros_like(y), y)["rmse"]
        return (
            f"A model that always said {figure(task.mean)}, the mean in training, would have an "
            f"RMSE of {figure(error)}."
        )
    if isinstance(task, MultiLabel):
        chance = task.rank(np.zeros_like(y), y)
        return f"Without reading its input, a model's mean average precision is {chance:.3f}."
    commonest = int(data.counts().argmax())
    chance = 1 / len(set(y)) if commonest in y else 0
    return (
        f'A model that always said "{data.classes[commonest]}" would score '
        f"{np.mean(y == commonest):.3f} and {chance:.3f}."
    )


def task_sections(job: Job, logits: Logits) -> list[Element]:
    _, y = job.held_out
    answers = job.task.answers(logits)
    if isinstance(job.task, Regression):
        return _for_numbers(job, answers[:, 0])
    if isinstance(job.task, MultiLabel):
        return _for_labels(job, logits, answers, y > 0)
    return _for_classes(job, answers, y)


def _for_classes(job: Job, chances: Answers, y: Targets) -> list[Element]:
    classes = job.data.classes
    guesses = chances.argmax(-1)
    own = chances[np.arange(len(y)), y]
    wrong = np.flatnonzero(y != guesses)
    worst = {
        at: [classes[y[at]], classes[guesses[at]], f"{own[at]:.3f}", f"{chances[at].max():.3f}"]
        for at in _least(own, wrong)
    }
    words = f"Of {len(wrong):,} mistakes, these gave their label the least probability."
    heads = "label", "predicted", "p(label)", "p(predicted)"
    return [
        section("Scores by class", _scores(job.data, "class", y, guesses)),
        section("Confusion matrix", *_confusion(classes, y, guesses)),
        _mistakes(job, words, heads, worst, names=2),
    ]


def _for_labels(
    job: Job, logits: Logits, chances: Answers, true: NDArray[np.bool_]
) -> list[Element]:
    labels = job.data.classes
    given = logits > 0

    def named(row: int, chosen: NDArray[np.bool_]) -> str:
        return "; ".join(f"{labels[n]}\u00a0{chances[row, n]:.3f}" for n in np.flatnonzero(chosen))

    wrong = np.flatnonzero((given != true).any(1))
    own = np.where(true, chances, 1 - chances).min(1)
    worst = {
        at: [named(at, each[at]) for each in (true & given, true & ~given, given & ~true)]
        for at in _least(own, wrong)
    }
    words = (
        f"Of {len(wrong):,} {job.data.noun}s with a label too many or too few, the model was "
        "surest of these. Each label stands with its probability."
    )
    precisions = [
        average_precision(logits[:, at], true[:, at]) if true[:, at].any() else np.nan
        for at in range(len(labels))
    ]
    scores = _scores(job.data, "label", true, given, precisions)
    rule = paragraph("A label is predicted where its probability is over 0.5.")
    return [
        section("Scores by label", rule, scores),
        _mistakes(job, words, ("found", "missed", "wrongly given"), worst, names=3),
    ]


def _for_numbers(job: Job, said: Answers) -> list[Element]:
    true = np.array([example.label for example in job.data.held_out])
    errors = said - true
    worst = {
        at: [figure(true[at]), figure(said[at]), figure(errors[at])]
        for at in _least(-np.abs(errors), np.flatnonzero(errors))
    }
    drawn = np.random.default_rng(0).permutation(len(true))[:_POINTS]
    points = list(zip(true[drawn].tolist(), said[drawn].tolist(), strict=True))
    title = f"{len(points):,} held-out {job.data.noun}s; those on the line are exactly right"
    chart = agreement_chart(title, points, x=f"{job.data.classes[0]:.50}", y="predicted")
    words = "These predictions are the furthest from their labels."
    return [
        section("Predictions against labels", chart),
        _mistakes(job, words, ("label", "predicted", "error"), worst, names=0),
    ]


def _scores(
    data: DataSet, noun: str, y: Targets, given: Targets, precisions: Sequence[float] = ()
) -> Element:
    """A row for each class or label. The latter have their average `precisions` too."""
    # scikit-learn has these, but importing it would add a tenth to a short run.
    if y.ndim == 1:
        counts = (np.bincount(x, minlength=len(data.classes)) for x in (y, given, y[y == given]))
    else:
        counts = (np.count_nonzero(x, axis=0) for x in (y, given, np.logical_and(y, given)))
    held_out, said, right = counts
    with np.errstate(invalid="ignore"):
        scores = [right / said, right / held_out, 2 * right / (said + held_out)]
    heads = [noun, "precision", "recall", "F1"]
    if precisions:
        heads.append("average precision")
        scores.append(np.array(precisions))
    rows = (
        [name, *("none" if np.isnan(x) else f"{x:.3f}" for x in own), f"{n:,.0f}", f"{trained:,}"]
        for name, trained, n, *own in zip(
            data.classes, data.counts(), held_out, *scores, strict=True
        )
    )
    return table([*heads, "held out", "trained on"], rows)


def _confusion(classes: Sequence[str], y: Targets, guesses: Targets) -> list[Element]:
    wrong = y != guesses
    involved = np.bincount([*y[wrong], *guesses[wrong], *set(y)], minlength=len(classes))
    shown = np.sort(np.argsort(-involved, kind="stable")[:_MATRIX_CLASSES])
    counts = np.stack([(guesses[y == at, None] == shown).sum(axis=0) for at in shown])
    names = [classes[at] for at in shown]
    words = "Each row is a true class, and each column a predicted one. Shades are shares of a row."
    if len(shown) == len(classes):
        return [paragraph(words), matrix("true class", names, names, counts.tolist())]
    others = np.bincount(y, minlength=len(classes))[shown] - counts.sum(1)
    counts = np.column_stack([counts, others])
    pairs = Counter(zip(y[wrong], guesses[wrong], strict=True)).most_common(_MISTAKES)
    rows = [[classes[true], classes[guess], f"{n:,}"] for (true, guess), n in pairs]
    parts = [
        paragraph(f"{words} These are the {len(shown)} most confused classes of {len(classes):,}."),
        matrix("true class", names, [*names, "(any other)"], counts.tolist()),
    ]
    if rows:
        parts.append(paragraph("The commonest confusions, among all classes:"))
        parts.append(table(("true class", "predicted", "times"), rows, words=2))
    return parts


def _least(merits: Answers, among: NDArray[np.intp]) -> list[int]:
    """The few examples `among` some that have the least merit."""
    return among[np.argsort(merits[among], kind="stable")[:_MISTAKES]].tolist()


def _mistakes(
    job: Job, words: str, heads: Sequence[str], worst: dict[int, list[str]], names: int
) -> Element:
    """Some held-out examples, each with its cells. The first `names` of those are text."""
    if not worst:
        return section("Worst mistakes", paragraph("It made none."))
    data = job.data
    rows = (
        [*shown, data.held_out[at].place, *map(breakable, cells)]
        for (at, cells), shown in zip(worst.items(), _shown(job, list(worst)), strict=True)
    )
    inputs = ("text", "second text") if data.paired else (data.kind,)
    return section(
        "Worst mistakes",
        paragraph(f"{words} Wrong labels often turn up here."),
        table((*inputs, "where", *heads), rows, words=len(inputs) + 1 + names),
    )


def _shown(job: Job, rows: list[int]) -> list[list[Content]]:
    """For each example, its image as the model saw it, or the start of its texts."""
    images, _ = job.held_out
    examples = [job.data.held_out[at] for at in rows]
    if not isinstance(images, Images):
        texts = (each.content if job.data.paired else [each.content] for each in examples)
        return [[f"{x[:_EXCERPT]}…" if len(x) > _EXCERPT else x for x in own] for own in texts]
    shown: list[list[Content]] = []
    for example, picture in zip(examples, images.cut(rows), strict=True):
        width = max(round(_THUMBNAIL * picture.width / picture.height), 1)
        encoded = io.BytesIO()
        picture.resize((width, _THUMBNAIL)).save(encoded, "PNG")
        shown.append([image(encoded.getvalue(), example.place)])
    return shown
