"""What `finetune` reports, as a table or as JSON."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import click

from unifreeze._cli._terminal import print_table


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
