"""What `finetune` reports: its results as a table or as JSON, and report.html for each run."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

import click
import numpy as np
from numpy.typing import NDArray

import unifreeze as uf
from unifreeze._cli._data._images import Images
from unifreeze._cli._job import MONITOR, Job
from unifreeze._cli._terminal import print_table
from unifreeze._html._charts import line_chart
from unifreeze._html._elements import (
    Content,
    element,
    image,
    paragraph,
    preformatted,
    section,
    shaded,
    side_by_side,
    table,
)
from unifreeze._html._page import save_page

_MATRIX_CLASSES = 25  # more would not fit on a screen
_MISTAKES = 20
_THUMBNAIL = 96  # pixels
_EXCERPT = 400  # characters

Labels = NDArray[np.int64]


@dataclass(frozen=True)
class Result:
    engine: str
    accuracy: float
    balanced_accuracy: float
    epoch: int  # that the scores and the saved model are of
    trainable: int
    frozen: int
    moved: Sequence[str]  # the frozen values that the audit saw change
    seconds: float


def print_results(results: Sequence[Result], as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps([_as_data(result) for result in results], indent=2))
    else:
        scores = "held-out accuracy", "balanced"
        header = ("engine", *scores, "trainable", "frozen", "time", "frozen bits")
        print_table(header, [_as_row(result) for result in results])


def _as_data(result: Result) -> dict[str, object]:
    return {
        "engine": result.engine,
        "accuracy": result.accuracy,
        "balanced_accuracy": result.balanced_accuracy,
        "trainable": result.trainable,
        "frozen": result.frozen,
        "frozen_unchanged": not result.moved,
        "seconds": round(result.seconds, 2),
    }


def _as_row(result: Result) -> tuple[str, ...]:
    return (
        result.engine,
        f"{result.accuracy:.3f}",
        f"{result.balanced_accuracy:.3f}",
        f"{result.trainable:,}",
        f"{result.frozen:,}",
        f"{result.seconds:.1f} s",
        "CHANGED" if result.moved else "unchanged",
    )


def save_report(
    path: Path,
    job: Job,
    result: Result,
    net: uf.Block,
    history: Sequence[Mapping[str, float]],
    logits: NDArray[np.float32],
) -> None:
    _, labels = job.held_out
    chances = uf.ops.softmax(logits.astype(np.float64), axis=-1)
    guesses = logits.argmax(-1)
    save_page(
        path,
        f"A classifier of {job.data.kind}s, from {job.model.source}",
        *_overview(job, result),
        section("Learning curves", _curves(history)),
        section("Scores by class", _scores(job, labels, guesses)),
        section("Confusion matrix", *_confusion(job.data.classes, labels, guesses)),
        section("Worst mistakes", *_mistakes(job, labels, guesses, chances)),
        section("What trained", preformatted(str(net.summary()))),
    )


def _overview(job: Job, result: Result) -> list[Element]:
    data = job.data
    _, labels = job.held_out
    commonest = int(data.counts().argmax())
    chance = 1 / len(set(labels)) if commonest in labels else 0
    audit = "Frozen values CHANGED, so do not use it." if result.moved else "No frozen bit changed."
    return [
        paragraph(
            element("b", f"Accuracy {result.accuracy:.3f}, "),
            element("b", f"balanced accuracy {result.balanced_accuracy:.3f}"),
            f" on {len(labels):,} held-out {data.kind}s, after epoch {result.epoch}. ",
            f'A model that always said "{data.classes[commonest]}" would score '
            f"{np.mean(labels == commonest):.3f} and {chance:.3f}.",
        ),
        paragraph(
            f"It trained {result.trainable:,} of {result.trainable + result.frozen:,} numbers on "
            f"{len(data.training):,} {data.kind}s, with {result.engine}. {audit}"
        ),
        *map(paragraph, data.notes),
    ]


def _curves(history: Sequence[Mapping[str, float]]) -> Element:
    def series(names: Mapping[str, str]) -> dict[str, list[tuple[float, float]]]:
        # A run of version 1 recorded no history.
        return {n: [(e["epoch"], e[key]) for e in history if key in e] for n, key in names.items()}

    losses = series({"training": "loss", "held out": "val_loss"})
    scores = series({"accuracy": "val_accuracy", "balanced accuracy": MONITOR})
    return side_by_side(
        line_chart("Loss", losses, x="epoch", y="loss"),
        line_chart("Held-out scores", scores, x="epoch", y="share right"),
    )


def _scores(job: Job, labels: Labels, guesses: Labels) -> Element:
    from sklearn.metrics import precision_recall_fscore_support  # slow to import

    classes = job.data.classes
    *scores, held_out = precision_recall_fscore_support(
        labels, guesses, labels=range(len(classes)), zero_division=np.nan
    )
    rows = (
        [name, *("none" if np.isnan(x) else f"{x:.3f}" for x in own), f"{n:,.0f}", f"{trained:,}"]
        for name, trained, n, *own in zip(
            classes, job.data.counts(), held_out, *scores, strict=True
        )
    )
    return table(("class", "precision", "recall", "F1", "held out", "trained on"), rows)


def _confusion(classes: Sequence[str], labels: Labels, guesses: Labels) -> list[Element]:
    from sklearn.metrics import confusion_matrix  # slow to import

    wrong = labels != guesses
    totals = np.bincount(labels, minlength=len(classes))
    involved = np.bincount([*labels[wrong], *guesses[wrong], *set(labels)], minlength=len(classes))
    shown = np.sort(np.argsort(-involved, kind="stable")[:_MATRIX_CLASSES])
    counts = confusion_matrix(labels, guesses, labels=shown)
    rows = (
        [classes[at], *(shaded(f"{n:,}", n / max(totals[at], 1)) for n in row)]
        for at, row in zip(shown, counts, strict=True)
    )
    words = "Each row is a true class, and each column a predicted one. Shades are shares of a row."
    if len(shown) < len(classes):
        words += f" These are the {len(shown)} most confused classes."
    return [paragraph(words), table(["true class", *(classes[at] for at in shown)], rows)]


def _mistakes(
    job: Job, labels: Labels, guesses: Labels, chances: NDArray[np.float64]
) -> list[Element]:
    wrong = np.flatnonzero(labels != guesses)
    own = chances[np.arange(len(labels)), labels]
    if not len(wrong):
        return [paragraph("It made none.")]
    worst = wrong[np.argsort(own[wrong], kind="stable")[:_MISTAKES]].tolist()
    data = job.data
    rows = (
        [
            *(shown, data.held_out[at].place, data.classes[labels[at]], data.classes[guesses[at]]),
            *(f"{own[at]:.3f}", f"{chances[at].max():.3f}"),
        ]
        for at, shown in zip(worst, _shown(job, worst), strict=True)
    )
    heads = data.kind, "where", "label", "predicted", "p(label)", "p(predicted)"
    words = (
        f"Of {len(wrong):,} mistakes, these gave their label the least probability. "
        "Wrong labels often turn up here."
    )
    return [paragraph(words), table(heads, rows, words=4)]


def _shown(job: Job, rows: list[int]) -> list[Content]:
    """Images as the model saw them, or the start of texts."""
    images, _ = job.held_out
    if not isinstance(images, Images):
        texts = (job.data.held_out[at].content for at in rows)
        return [f"{text[:_EXCERPT]}…" if len(text) > _EXCERPT else text for text in texts]
    shown: list[Content] = []
    for at, picture in zip(rows, images.cut(rows), strict=True):
        width = max(round(_THUMBNAIL * picture.width / picture.height), 1)
        encoded = io.BytesIO()
        picture.resize((width, _THUMBNAIL)).save(encoded, "PNG")
        shown.append(image(encoded.getvalue(), job.data.held_out[at].place))
    return shown
