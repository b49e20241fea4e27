"""`unifreeze finetune`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from unifreeze._cli._options import COUNT, PATH, RATE, model_and_data
from unifreeze._cli._terminal import say
from unifreeze._engines import backend_named, first_working, is_main_process, probe, registered
from unifreeze._errors import FreezeViolation, UnifreezeError, listing
from unifreeze._policy._policy import Policy


@click.command()
@model_and_data
@click.option("--engine", metavar="NAME", help="An engine, or all.  [default: torch, if it works]")
@click.option(
    "--last",
    type=COUNT,
    metavar="N",
    help="Train the last N blocks too, or with --lora adapt only those.",
)
@click.option("--unfreeze", multiple=True, metavar="SELECTOR", help="Train this too. Repeatable.")
@click.option("--policy", type=PATH, metavar="FILE", help="Rules to apply before --unfreeze.")
@click.option(
    "--epochs",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    metavar="N",
    help="With 0, the head is only probed.",
)
@click.option(
    "--patience",
    type=COUNT,
    metavar="N",
    help="Stop after N epochs without a better score, and keep the best, or the probe.",
)
@click.option(
    "--lr",
    type=RATE,
    metavar="X",
    help="AdamW's top rate for pretrained layers and adapters, or the rate of a head that trains "
    "alone.  [default: 1e-4, and 1e-3 for adapters]",
)
@click.option(
    "--out", type=PATH, metavar="DIR", help="Save each epoch and a report to DIR/ENGINE/."
)
@click.option("--resume", is_flag=True, help="Go on with the run in --out.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def command(
    engine: str | None,
    last: int | None,
    unfreeze: tuple[str, ...],
    policy: Path | None,
    epochs: int,
    patience: int | None,
    lr: float | None,
    out: Path | None,
    resume: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Train a pretrained model on labelled images or texts, evaluate it and audit it."""
    from unifreeze._cli._job import claimed, make_job  # these are slow to import
    from unifreeze._cli._report import Result, print_results
    from unifreeze._cli._tuning import Interrupted, Settings, require_free, saved_classifier, tune

    if resume and out is None:
        raise UnifreezeError("--resume needs the run's folder. Pass the same --out as before.")
    rules = Policy() if policy is None else Policy.load(policy)
    settings = Settings(last, rules, unfreeze, epochs, patience, lr)
    chosen = _choose_engines(engine, out if resume else None)
    folders = {name: out / name for name in chosen} if out else {}
    resumed = saved_classifier(folders.values()) if resume else None
    job = make_job(**options, resumed=resumed, engine=None if engine == "all" else chosen[0])
    if job.model.native and engine == "all":
        say(f"{job.model.source} runs only on torch, so the other engines are left out.")
        chosen = ["torch"]
        folders = {"torch": out / "torch"} if out else {}
    if out is None:
        say("Nothing is saved without --out DIR.")
    results: list[Result] = []
    try:
        with ExitStack() as stack:
            for name, folder in folders.items():
                stack.enter_context(claimed(folder, name))
                require_free(folder, resume)
            for name in chosen:
                unit = "epoch" if epochs == 1 else "epochs"
                say(f"{name}: training for {epochs} {unit}.")
                results.append(tune(job, settings, name, folders.get(name)))
    except Interrupted as where:
        say(f"Stopped. The run is saved in {where}. Run the same command with --resume to go on.")
        raise SystemExit(130) from None
    finally:
        if results and all(is_main_process(backend_named(name)) for name in chosen):
            print_results(results, job.task, as_json)
    if moved := [f"{path} on {result.engine}" for result in results for path in result.moved]:
        raise FreezeViolation(
            f"These frozen values differ from those of --model: {listing(moved)}. "
            "Do not use the result. If no other program changed the run's files, report a bug."
        )


def _choose_engines(wanted: str | None, resumed: Path | None) -> list[str]:
    if wanted not in (None, "all"):
        return [backend_named(str(wanted)).name]
    first = first_working([n for n in registered() if resumed and (resumed / n).is_dir()])
    if wanted is None:
        return [first]
    for name in registered():
        if isinstance(fault := probe(name), str):
            say(f"{name} is left out. {fault}")
    return [name for name in registered() if not isinstance(probe(name), str)]
