"""`unifreeze search`."""

import json
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

import unifreeze as uf
from unifreeze._cli._options import COUNT, MODEL_HELP, PATH, RATE, job_options
from unifreeze._cli._terminal import say
from unifreeze._engines import backend_named, first_working, is_main_process

_POLICY_FILE = "policy.toml"
_PAGE_FILE = "search.html"


@click.command()
@click.option("--model", "models", multiple=True, metavar="ID", help=f"Repeatable. {MODEL_HELP}")
@job_options
@click.option("--engine", metavar="NAME", help="[default: torch, if it works]")
@click.option(
    "--last",
    type=click.IntRange(0),
    multiple=True,
    metavar="N",
    help="Try the head with the last N blocks. Repeatable.  [default: 0, 1 and 2]",
)
@click.option("--policy", type=PATH, multiple=True, metavar="FILE", help="Try this. Repeatable.")
@click.option(
    "--lr",
    type=RATE,
    multiple=True,
    metavar="X",
    help="Try this rate. Repeatable.  [default: 3e-5 and 1e-4, or for adapters 3e-4 and 1e-3]",
)
@click.option("--epochs", type=COUNT, default=3, show_default=True, help="Of each trial.")
@click.option("--out", type=PATH, metavar="DIR", help=f"Write {_POLICY_FILE} and {_PAGE_FILE}.")
@click.option("--json", "as_json", is_flag=True, help="Print the trials as JSON.")
def command(
    models: tuple[str, ...],
    engine: str | None,
    last: tuple[int, ...],
    policy: tuple[Path, ...],
    lr: tuple[float, ...],
    epochs: int,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Find which model and which of its layers should train, and at what rate, by trying a few."""
    from unifreeze._cli._job import claimed, make_job  # these are slow to import
    from unifreeze._cli._searching import Choices, search

    policies = {str(file): uf.Policy.load(file) for file in policy}
    best_file = out / _POLICY_FILE if out else None
    if best_file and best_file.exists():
        raise uf.PolicyError(
            f'The search would overwrite "{best_file}". Remove it, or choose another --out.'
        )
    name = backend_named(engine).name if engine else first_working()
    sources: list[str | None] = list(dict.fromkeys(models)) or [None]
    jobs = [make_job(model=source, engine=name, **options) for source in sources]
    if len({job.data.kind for job in jobs}) > 1:
        raise uf.DataError("Some of these models take texts and others images. Name one kind.")
    with claimed(out, name) if out else nullcontext():
        result = search(jobs, Choices(last, policies, lr, epochs), name)
        if not is_main_process(backend_named(name)):
            return
        click.echo(json.dumps(result.to_dict(), indent=2) if as_json else result)
        if out is None:
            say("Nothing is saved without --out DIR.")
            return
        result.save(out / _PAGE_FILE)
        result.best.policy.save(out / _POLICY_FILE)
    best = result.best
    model = best._model or sources[0]
    epoch = str(best._epoch)  # which may be 0
    chosen = {"engine": name, "policy": best_file, "lr": best.lr, "epochs": epoch, "out": out}
    say(f"See {out / _PAGE_FILE}. To train the best trial's model:")
    say(f"  unifreeze finetune {shlex.join(_words({'model': model, **options, **chosen}))}")


def _words(options: dict[str, object]) -> list[str]:
    """Options as they are typed, without those that are not set."""
    named = {f"--{name.replace('_', '-')}": value for name, value in options.items() if value}
    return [str(word) for pair in named.items() for word in pair if word is not True]
