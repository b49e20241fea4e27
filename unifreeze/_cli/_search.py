"""`unifreeze search`."""

import json
import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import click

import unifreeze as uf
from unifreeze._cli._options import COUNT, PATH, RATE, model_and_data
from unifreeze._cli._terminal import say
from unifreeze._engines import backend_named, first_working, is_main_process

_POLICY_FILE = "policy.toml"
_PAGE_FILE = "search.html"


@click.command()
@model_and_data
@click.option("--engine", metavar="NAME", help="[default: one that works]")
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
    default=(1e-2, 1e-3, 1e-4),
    show_default=True,
    metavar="X",
    help="Try this rate. Repeatable.",
)
@click.option("--epochs", type=COUNT, default=5, show_default=True, help="Of each trial.")
@click.option("--out", type=PATH, metavar="DIR", help=f"Write {_POLICY_FILE} and {_PAGE_FILE}.")
@click.option("--json", "as_json", is_flag=True, help="Print the trials as JSON.")
def command(
    engine: str | None,
    last: tuple[int, ...],
    policy: tuple[Path, ...],
    lr: tuple[float, ...],
    epochs: int,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Find which layers should train, and at what rate, by trying a few."""
    from unifreeze._cli._job import claimed, make_job  # slow to import

    policies = dict(map(_depth, last)) | {str(file): uf.Policy.load(file) for file in policy}
    best_file = out / _POLICY_FILE if out else None
    if best_file and best_file.exists():
        raise uf.PolicyError(
            f'The search would overwrite "{best_file}". Remove it, or choose another --out.'
        )
    name = backend_named(engine).name if engine else first_working()
    job = make_job(**options)
    with claimed(out, name) if out else nullcontext():
        result = uf.search(
            lambda: job.make_block(name)[0],
            job.training,
            validation=job.held_out,
            policies=policies or None,
            lrs=lr,
            epochs=epochs,
            batch_size=job.batch(),
            monitor=job.task.monitor,
            mode="max",
            progress=True,
            metrics={job.task.ranking: job.task.rank},
            **job.trainer_options(),
        )
        if not is_main_process(backend_named(name)):
            return
        click.echo(json.dumps(result.to_dict(), indent=2) if as_json else result)
        if out is None:
            say("Nothing is saved without --out DIR.")
            return
        result.save(out / _PAGE_FILE)
        result.best.policy.save(out / _POLICY_FILE)
    given = [*_given(options), "--engine", name, "--policy", str(best_file)]
    again = shlex.join(["unifreeze", "finetune", *given, "--lr", f"{result.best.lr:g}"])
    say(f"See {out / _PAGE_FILE}. To train the best trial's model:")
    # With so much patience, it cannot stop before the trial's best epoch.
    say(f"  {again} --epochs {2 * epochs} --patience {epochs} --out {shlex.quote(str(out))}")


def _depth(blocks: int) -> tuple[str, uf.Policy]:
    """The name and the policy for training so many last blocks beside the new values."""
    if not blocks:
        return "new values", uf.Policy()
    name = f"last {blocks} blocks" if blocks > 1 else "last block"
    return name, uf.Policy().unfreeze(uf.last_blocks(blocks))


def _given(options: dict[str, object]) -> list[str]:
    """The options that `finetune` has too, as they were typed."""
    named = {f"--{name.replace('_', '-')}": value for name, value in options.items() if value}
    return [str(word) for pair in named.items() for word in pair if word is not True]
