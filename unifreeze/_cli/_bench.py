"""`unifreeze bench`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import unifreeze as uf
from unifreeze._engines import first_working
from unifreeze._errors import DataError, PolicyError
from unifreeze.backend import leaves_in
from unifreeze.backend._step import Loss
from unifreeze.backend._structure import scored_logits
from unifreeze.bench._result import printable
from unifreeze.bench._statistics import EXIT_CODES

_FILE = click.Path(path_type=Path, dir_okay=False)


@click.command()
@click.option("--model", default="timm/resnet18.a1_in1k", show_default=True, metavar="SOURCE")
@click.option("--engine", metavar="NAME", help="By default, the first that works here.")
@click.option("--policy", "files", multiple=True, metavar="FILE", help="A policy to measure.")
@click.option("--unfreeze", multiple=True, metavar="SELECTOR", help="Measure training only this.")
@click.option("--batch-size", type=click.IntRange(min=1), default=8, show_default=True)
@click.option("--image-size", type=click.IntRange(min=1), default=96, show_default=True)
@click.option("--length", type=click.IntRange(min=1), default=32, help="Of each text or sound.")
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
    batch, loss = _random_batch(block, batch_size, image_size, length)
    result = uf.bench.compare(
        lambda: uf.load(model, engine=name),
        batch,
        policies or _usual_policies(block),
        loss=loss,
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


def _random_batch(block: uf.Block, size: int, pixels: int, length: int) -> tuple[object, Loss]:
    """Random inputs that the model takes with their targets, and a squared error that fits."""
    rng = np.random.default_rng(0)
    failure: Exception | None = None
    for x in _random_inputs(block, rng, size, pixels, length):
        try:
            output = block.predict(**x) if isinstance(x, dict) else block.predict(x)
        except Exception as error:  # each engine has errors of its own for what does not fit
            failure = error
            continue
        if (logits := scored_logits(output)) is None:
            return (x, np.zeros(size, np.float32)), _mean_squares
        return (x, rng.standard_normal(logits.shape, np.float32)), "mse"
    shapes = " and ".join(str(array.shape) for array in leaves_in(x))
    cause = printable(f"{type(failure).__name__}: {failure}")
    raise DataError(
        f"The model does not take random inputs of shape {shapes} ({cause:.200}). Set "
        "--image-size or --length, or call unifreeze.bench.compare with a batch of your own."
    ) from failure


def _random_inputs(
    block: uf.Block, rng: np.random.Generator, size: int, pixels: int, length: int
) -> Iterator[object]:
    """The input that the first weight reads. Then, by name, all that the model may need."""
    weights = [p for p in block.parameters() if p.role in ("weight", "embedding")]
    if not weights:
        raise DataError("Cannot tell what this model takes. Call unifreeze.bench.compare on it.")

    def input_of(weight: uf.Parameter) -> NDArray[np.generic]:
        shape = weight.shape or ()
        if weight.role == "embedding":
            return rng.integers(0, shape[0], (size, length))
        if shape[1:-1] == (1,):  # models of raw sound take no axis of channels
            return rng.standard_normal((size, length), np.float32)
        extent = {3: (length,), 4: (pixels, pixels)}.get(len(shape), ())
        return rng.standard_normal((size, shape[1], *extent), np.float32)

    yield input_of(weights[0])
    tables = [p for p in weights if p.role == "embedding"]
    kernels = [p for p in weights if len(p.shape or ()) == 4]
    readers = {
        "input_ids": tables,
        "decoder_input_ids": sorted(tables, key=lambda table: "pos" in table.path),
        "pixel_values": kernels,
        "input_features": [p for p in weights if len(p.shape or ()) == 3],
    }
    names = [name for name in block._place.layer().inputs if readers.get(name)]
    if len(names) > 1:
        yield {name: input_of(readers[name][0]) for name in names}


def _mean_squares(output: object, y: object) -> object:
    """A loss for a model without logits. It reads every output, so that each layer counts."""
    arrays = (x for x in leaves_in(output) if "float" in str(getattr(x, "dtype", "")))
    return sum(uf.ops.mean(x * x) for x in arrays)
