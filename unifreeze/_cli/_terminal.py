"""Tables and notes for the terminal, in which names from files stay text."""

from collections.abc import Iterable, Sequence

import click


def say(text: str) -> None:
    from unifreeze._summary._wording import printable  # rich is slow to import

    click.echo(printable(text), err=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> None:
    """Prints a table whose first `names` columns are text, and the others figures."""
    from rich import box  # slow to import
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from unifreeze._summary._wording import printable

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="left" if index < names else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # A log or a pipe gets each row on one line.
    Console(width=None if Console().is_terminal else 10_000).print(table)
