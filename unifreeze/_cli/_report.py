"""What `finetune` reports: its results as a table or as JSON, and report.html for each run."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

import click

import unifreeze as uf
from unifreeze._cli._job import Job
from unifreeze._cli._report_sections import baseline, task_sections
from unifreeze._cli._tasks import Classes, Logits, Regression, Task, figure
from unifreeze._cli._terminal import print_table
from unifreeze._html._charts import line_chart
from unifreeze._html._elements import element, paragraph, preformatted, section, side_by_side
from unifreeze._html._page import save_page


@dataclass(frozen=True)
class Result:
    engine: str
    scores: Mapping[str, float]  # on the held-out examples
    epoch: int  # that the scores and the saved model are of
    trainable: int
    frozen: int
    moved: Sequence[str]  # the frozen values that the audit saw change
    seconds: float


def print_results(results: Sequence[Result], task: Task, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps([_as_data(result) for result in results], indent=2))
    else:
        first, *others = task.titles.values()
        scores = f"held-out {first}", *others
        header = ("engine", *scores, "trainable", "frozen", "time", "frozen bits")
        print_table(header, [_as_row(result) for result in results])


def _as_data(result: Result) -> dict[str, object]:
    return {
        "engine": result.engine,
        **result.scores,
        "trainable": result.trainable,
        "frozen": result.frozen,
        "frozen_unchanged": not result.moved,
        "seconds": round(result.seconds, 2),
    }


def _as_row(result: Result) -> tuple[str, ...]:
    return (
        result.engine,
        *map(figure, result.scores.values()),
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
    logits: Logits,
) -> None:
    kind = "regression model" if isinstance(job.task, Regression) else "classifier"
    save_page(
        path,
        f"A {kind} of {job.data.noun}s, from {job.model.source}",
        *_overview(job, result),
        section("Learning curves", _curves(job.task, history)),
        *task_sections(job, logits),
        section("What trained", preformatted(str(net.summary()))),
    )


def _overview(job: Job, result: Result) -> list[Element]:
    data = job.data
    _, y = job.held_out
    scores = ", ".join(f"{job.task.titles[name]} {figure(x)}" for name, x in result.scores.items())
    audit = "Frozen values CHANGED, so do not use it." if result.moved else "No frozen bit changed."
    return [
        paragraph(
            element("b", scores[0].upper() + scores[1:]),
            f" on {len(y):,} held-out {data.noun}s, after epoch {result.epoch}. ",
            baseline(data, y),
        ),
        paragraph(
            f"It trained {result.trainable:,} of {result.trainable + result.frozen:,} numbers on "
            f"{len(data.training):,} {data.noun}s, with {result.engine}. {audit}"
        ),
        *map(paragraph, data.notes),
    ]


def _curves(task: Task, history: Sequence[Mapping[str, float]]) -> Element:
    def series(names: Mapping[str, str]) -> dict[str, list[tuple[float, float]]]:
        # A run of version 1 recorded no history.
        return {n: [(e["epoch"], e[key]) for e in history if key in e] for n, key in names.items()}

    losses = series({"training": "loss", "held out": "val_loss"})
    scores = {task.titles[task.ranking]: task.monitor}
    if isinstance(task, Classes):
        scores = {"accuracy": "val_accuracy", **scores}
    loss = "squared error, standardised" if isinstance(task, Regression) else "loss"
    return side_by_side(
        line_chart("Loss", losses, x="epoch", y=loss),
        line_chart("Held-out scores", series(scores), x="epoch", y="score"),
    )
