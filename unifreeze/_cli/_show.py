"""`unifreeze show`."""

from contextlib import suppress
from pathlib import Path

import click

from unifreeze._atomic import replacing
from unifreeze._block import Block
from unifreeze._checkpoint._native import Request, SavedNative
from unifreeze._checkpoint._sources import Files, locate
from unifreeze._checkpoint._weights import Weights
from unifreeze._create import load
from unifreeze._errors import UnifreezeError
from unifreeze._policy._policy import Policy
from unifreeze._tree._place import Place


@click.command()
@click.argument("source")
@click.option("--policy", metavar="FILE", help="Show the state after this TOML or JSON policy.")
@click.option("--html", metavar="FILE", help="Also write the summary as a collapsible page.")
@click.option("--depth", type=click.IntRange(0), help="Open the tree to this many levels.")
def command(source: str, policy: str | None, html: str | None, depth: int | None) -> None:
    """Show what trains and what is frozen in a model or checkpoint.

    SOURCE is a file of weights, a folder or a Hugging Face id. It is not changed.
    """
    from rich.console import Console  # slow to import

    from unifreeze._summary import summarise

    rules = Policy() if policy is None else Policy.load(policy)
    files = locate(source)
    target = None if html is None else Path(html).expanduser()
    inputs = [files.weights.resolve(), policy and Path(policy).expanduser().resolve()]
    if target is not None and target.resolve() in inputs:
        raise UnifreezeError(
            f'--html would overwrite "{html}". Name a new file, such as show.html.'
        )
    place, remarks = _opened(source, files)
    Block(place).apply_policy(rules)
    summary = summarise(place, depth, source, remarks)
    if target is not None:
        with replacing(target, UnifreezeError) as draft:
            draft.write_text(summary._document(), encoding="utf-8")
    Console().print(summary)


def _opened(source: str, files: Files) -> tuple[Place, list[str]]:
    """The model to show, with remarks. Only a load tells the layers of a saved native model."""
    from unifreeze._summary._header import open_header  # slow to import

    if SavedNative.of(Weights(files.weights)):
        with suppress(UnifreezeError):  # its header still shows the state of each value
            engine = Request(source).for_transformers().name
            return load(source, engine=engine, trainable="saved", dtype="auto")._place, []
    return open_header(source, files)
