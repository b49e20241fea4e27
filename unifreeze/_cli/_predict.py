"""`unifreeze predict`."""

import json
import textwrap
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from unifreeze._atomic import replacing
from unifreeze._checkpoint._sources import locate
from unifreeze._checkpoint._weights import Weights
from unifreeze._cli._options import COUNT, PATH, device, input_columns
from unifreeze._cli._terminal import print_table
from unifreeze._create import load
from unifreeze._engines import first_working
from unifreeze._errors import CheckpointError, DataError

if TYPE_CHECKING:
    from unifreeze._cli._classifier import Classifier
    from unifreeze._cli._data._queries import Query
    from unifreeze._cli._tasks import Answers, Task

    Answered = Iterator[tuple[Query, Answers]]

_EXCERPT = 60  # characters of a text in the table


@click.command()
@click.argument("checkpoint", type=PATH)
@click.argument("paths", nargs=-1, type=Path, metavar="[IMAGE|FOLDER|TABLE]...")
@click.option("--text", "texts", multiple=True, help="A text to classify. Repeatable.")
@click.option("--text-pair", "seconds", multiple=True, help="The second text of each --text.")
@input_columns
@click.option("--engine", metavar="NAME", help="[default: the one that trained it, if it works]")
@device
@click.option("--batch-size", type=COUNT, default=32, show_default=True, metavar="N")
@click.option("--csv", "sheet", type=PATH, metavar="FILE", help="Write the results to this file.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every probability.")
def command(
    checkpoint: Path,
    paths: tuple[Path, ...],
    texts: tuple[str, ...],
    seconds: tuple[str, ...],
    text_column: str | None,
    pair_column: str | None,
    image_column: str | None,
    encoding: str | None,
    engine: str | None,
    device: str | None,
    batch_size: int,
    sheet: Path | None,
    as_json: bool,
) -> None:
    """Predict the labels of images or texts with a model that finetune saved."""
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
    columns = Columns(
        text_column, image_column, pair=pair_column, paired=classifier.paired, encoding=encoding
    )
    white = getattr(classifier.steps, "white", None)
    queries = read_queries(classifier.kind, paths, texts, seconds, columns, white)
    read = (path, *paths, *(query.content for query in queries if isinstance(query.content, Path)))
    if sheet and sheet.exists() and any(map(sheet.samefile, read)):
        raise DataError(f'--csv would overwrite "{sheet}". Name a new file, such as results.csv.')
    with ExitStack() as stack:
        # A file that cannot be written is found before the work.
        draft = stack.enter_context(replacing(sheet, DataError)) if sheet else None
        net = load(path, engine=engine or first_working([classifier.engine]), device=device)
        answers = classifier.answers(net, [query.content for query in queries], batch_size)
        answered: Answered = zip(queries, answers, strict=True)
        if as_json:
            answered = _printing_json(classifier, answered)
        if draft:
            _write(draft, classifier.task, queries, answered)
        elif as_json:
            deque(answered, maxlen=0)
        else:
            _print(classifier, answered)


def _printing_json(classifier: "Classifier", answered: "Answered") -> "Answered":
    """Hands the answers on, and prints them as a list of JSON as they pass."""
    before = "["
    for query, answer in answered:
        item = {**query.named(classifier.kind), **classifier.task.as_json(answer)}
        click.echo(f"{before}\n{textwrap.indent(json.dumps(item, indent=2), '  ')}", nl=False)
        before = ","
        yield query, answer
    click.echo("[]" if before == "[" else "\n]")


def _write(path: Path, task: "Task", queries: "Sequence[Query]", answered: "Answered") -> None:
    from unifreeze._cli._data._csv import write_table  # slow to import

    columns = list(dict.fromkeys(column for query in queries for column in query.cells))
    header = [f"given {name}" if name.lower() in task.columns else name for name, _ in columns]
    rows = (
        [*(query.cells.get(column, "") for column in columns), *task.cells(answer)]
        for query, answer in answered
    )
    write_table(path, [*header, *task.columns], rows)


def _print(classifier: "Classifier", answered: "Answered") -> None:
    lines = []
    for query, answer in answered:
        inputs = query.named(classifier.kind)
        if classifier.kind == "text":
            inputs = {name: _start_of(text) for name, text in inputs.items()}
        lines.append(inputs | classifier.task.line(answer))
    header = list(lines[0]) if lines else [classifier.kind]
    print_table(header, (list(line.values()) for line in lines), names=len(header))


def _start_of(text: str) -> str:
    return f"{text[: _EXCERPT - 3]}..." if len(text) > _EXCERPT else text
