"""`unifreeze bench`."""

import json
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import unifreeze as uf
from unifreeze._engines import first_working
from unifreeze._errors import DataError, PolicyError
from unifreeze.backend import main_output
from unifreeze.bench._statistics import EXIT_CODES

_FILE = click.Path(path_type=Path, dir_okay=False)


@click.command()
@click.option("--model", default="timm/resnet18.a1_in1k", show_default=True, metavar="SOURCE")
@click.option("--engine", metavar="NAME", help="By default, the first that works here.")
@click.option("--policy", "files", multiple=True, metavar="FILE", help="A policy to measure.")
@click.option("--unfreeze", multiple=True, metavar="SELECTOR", help="Measure training only this.")
@click.option("--batch-size", type=click.IntRange(min=1), default=8, show_default=True)
@click.option("--image-size", type=click.IntRange(min=1), default=96, show_default=True)
@click.option("--length", type=click.IntRange(min=1), default=32, help="Tokens in each text.")
@click.option("--baseline", type=_FILE, help="An earlier result to compare with.")
@click.option("--tolerance", type=float, default=0.05, show_default=True)
@click.option("--timing/--no-timing", default=True, help="Without timing, only count.")
@click.option("--out", type=_FILE, help="Save the result here, to serve as a baseline.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def command(
    model: str,
    engine: str | None,
    files: tuple[str, ...],
    unfreeze: tuple[str, ...],
    batch_size: int,
    image_size: int,
    length: int,
    out: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure what policies do to a training step of a model.

    Each --policy and each --unfreeze is one policy, applied to the frozen model. With neither,
    it measures training the last layer and training the biases.

    Exits with 0 for a pass, 3 for a regression and 4 if the timing is inconclusive.
    """
    policies = {f"unfreeze {selector}": uf.Policy().unfreeze(selector) for selector in unfreeze}
    for file in files:
        if Path(file).name in policies:
            raise PolicyError(f'Two policy files are named "{Path(file).name}". Rename one.')
        policies[Path(file).name] = uf.Policy.load(file)
    name = engine or first_working()
    block = uf.load(model, engine=name)
    result = uf.bench.compare(
        lambda: uf.load(model, engine=name),
        _random_batch(block, batch_size, image_size, length),
        policies or _usual_policies(block),
        loss="mse",  # the one named loss that fits an output of any shape
        **options,
    )
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else str(result))
    if out is not None:
        result.save(out)
    click.get_current_context().exit(EXIT_CODES[result.verdict])


def _usual_policies(block: uf.Block) -> dict[str, uf.Policy]:
    learnable = [p for p in block.parameters() if p.role not in ("statistic", "buffer")]
    last = learnable[-1].path.rpartition(".")[0] or learnable[-1].path
    policies = {f"unfreeze {last}": uf.Policy().unfreeze(last)}
    if biases := [p.path for p in learnable if p.role in ("bias", "norm_bias")]:
        policies["biases"] = uf.Policy().unfreeze(biases)
    return policies


def _random_batch(
    block: uf.Block, size: int, pixels: int, length: int
) -> tuple[NDArray[np.generic], NDArray[np.float32]]:
    """Tokens, images or vectors, as the first weight asks for, and targets like the output."""
    first = next((p for p in block.parameters() if len(p.shape or ()) > 1), None)
    if first is None or first.shape is None:
        raise DataError("Cannot tell what this model takes. Call unifreeze.bench.compare on it.")
    rng = np.random.default_rng(0)
    x: NDArray[np.generic]
    if first.role == "embedding":
        x = rng.integers(0, first.shape[0], (size, length))
    else:
        plane = (pixels, pixels) if len(first.shape) == 4 else ()
        x = rng.standard_normal((size, first.shape[1], *plane), np.float32)
    try:
        output = main_output(block.predict(x))
    except Exception as error:  # each engine has errors of its own for a shape that does not fit
        raise DataError(
            f"The model does not take inputs of shape {x.shape} ({type(error).__name__}). Set "
            "--image-size or --length, or call unifreeze.bench.compare with a batch of your own."
        ) from error
    return x, rng.standard_normal(output.shape, np.float32)
