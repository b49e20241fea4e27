"""`unifreeze engines`."""

import click

from unifreeze._engines import probe, registered


@click.command()
def command() -> None:
    """Show which engines work here, and how to get the others."""
    width = max(map(len, registered()), default=0)
    for name in registered():
        found = probe(name)
        state = f"does not work. {found}" if isinstance(found, str) else f"works ({found.version})"
        click.echo(f"{name:{width}}  {state}")
