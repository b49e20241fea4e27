"""`unifreeze predict`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from unifreeze._atomic import replacing
from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import Weights
from unifreeze._cli._data._csv import write_table
from unifreeze._cli._options import COUNT, PATH, device, input_columns
from unifreeze._cli._terminal import print_table
from unifreeze._create import load
from unifreeze._engines import first_working
from unifreeze._errors import CheckpointError, DataError

if TYPE_CHECKING:
    from unifreeze._cli._data._queries import Query

_SHOWN = 3
_EXCERPT = 60  # characters of a text in the table
_ANSWERS = ("class", "probability")

Ranking = list[tuple[str, float]]


@click.command()
@click.argument("checkpoint", type=PATH)
@click.argument("paths", nargs=-1, type=Path, metavar="[IMAGE|FOLDER|TABLE]...")
@click.option("--text", "texts", multiple=True, help="A text to classify. Repeatable.")
@input_columns
@click.option("--engine", metavar="NAME", help="[default: the one that trained it, if it works]")
@device
@click.option("--batch-size", type=COUNT, default=32, show_default=True, metavar="N")
@click.option("--csv", "sheet", type=PATH, metavar="FILE", help="Write the results to this file.")
@click.option("--json", "as_json", is_flag=True, help="Print every class's probability as JSON.")
def command(
    checkpoint: Path,
    paths: tuple[Path, ...],
    texts: tuple[str, ...],
    text_column: str | None,
    image_column: str | None,
    engine: str | None,
    device: str | None,
    batch_size: int,
    sheet: Path | None,
    as_json: bool,
) -> None:
    """Classify images or texts with a model that finetune saved."""
    from unifreeze._cli._classifier import classifier_in  # these are slow to import
    from unifreeze._cli._data._columns import Columns
    from unifreeze._cli._data._queries import read_queries

    path = locate(checkpoint).weights
    classifier = classifier_in(Weights(path))
    if classifier is None:
        raise CheckpointError(
            f'"{path}" holds no class names or preprocessing. '
            "Give a model that `unifreeze finetune --out DIR` saved."
        )
    columns = Columns(text_column, image_column)
    white = getattr(classifier.steps, "white", None)
    queries = read_queries(classifier.kind, paths, texts, columns, white)
    read = (path, *paths, *(query.content for query in queries if classifier.kind == "image"))
    if sheet and sheet.exists() and any(map(sheet.samefile, read)):
        raise DataError(f'--csv would overwrite "{sheet}". Name a new file, such as results.csv.')
    with ExitStack() as stack:
        # A file that cannot be written is found before the work.
        draft = stack.enter_context(replacing(sheet, DataError)) if sheet else None
        net = load(path, engine=engine or first_working([classifier.engine]), device=device)
        chances = classifier.classify(net, [query.content for query in queries], batch_size)
        rankings = [
            sorted(zip(classifier.classes, row, strict=True), key=lambda pair: -pair[1])
            for row in chances.tolist()
        ]
        answers = list(zip(queries, rankings, strict=True))
        if draft:
            _write(draft, answers)
    if as_json:
        data = [
            {classifier.kind: query.name, "class": ranking[0][0], "probabilities": dict(ranking)}
            for query, ranking in answers
        ]
        click.echo(json.dumps(data, indent=2))
    elif sheet is None:
        _print(classifier.kind, answers)


def _write(path: Path, answers: "list[tuple[Query, Ranking]]") -> None:
    columns = list(dict.fromkeys(column for query, _ in answers for column in query.cells))
    header = [f"given {name}" if name.lower() in _ANSWERS else name for name, _ in columns]
    rows: list[list[str | float]] = [
        [*(query.cells.get(column, "") for column in columns), best, round(chance, 6)]
        for query, ((best, chance), *_) in answers
    ]
    write_table(path, [*header, *_ANSWERS], rows)


def _print(kind: str, answers: "list[tuple[Query, Ranking]]") -> None:
    rows = []
    for query, ((best, chance), *others) in answers:
        long = kind == "text" and len(query.name) > _EXCERPT
        name = f"{query.name[: _EXCERPT - 3]}..." if long else query.name
        runners_up = ", ".join(f"{other} {p:.3f}" for other, p in others[: _SHOWN - 1])
        rows.append((name, best, f"{chance:.3f}", runners_up))
    print_table((kind, *_ANSWERS, "next"), rows, names=4)
