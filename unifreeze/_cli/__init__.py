"""The `unifreeze` command. A subcommand is the `command` of the module with its name, or here."""

import importlib
import io
import sys

import click

from unifreeze._cli._terminal import say
from unifreeze._engines import probe, registered
from unifreeze._errors import UnifreezeError

_COMMANDS = ("search", "finetune", "predict", "export", "show", "diff", "bench", "engines")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands or cmd_name not in _COMMANDS:
            return super().get_command(ctx, cmd_name)
        return importlib.import_module(f"{__name__}._{cmd_name}").command

    def invoke(self, ctx: click.Context) -> object:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except UnifreezeError as error:
            for line in f"{type(error).__name__}: {error}".split("\n"):
                say(line)
            ctx.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="unifreeze")
def main() -> None:
    """Say what trains and what stays fixed, on PyTorch, JAX and MXNet."""


@main.command()
def engines() -> None:
    """Show which engines work here, and how to get the others."""
    width = max(map(len, registered()), default=0)
    for name in registered():
        found = probe(name)
        state = f"does not work. {found}" if isinstance(found, str) else f"works ({found.version})"
        click.echo(f"{name:{width}}  {state}")
