"""Whether XLA's kernels for bfloat16 are any faster for a model on this machine."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from unifreeze.backend import Batch, Kernels, Work, leaves_in
from unifreeze_jax._arrays import Packed
from unifreeze_jax._peers import spans_processes
from unifreeze_jax._step._parallel import alone
from unifreeze_jax._step._precision import run_in
from unifreeze_jax._step._program import Layout

_TRIAL_EXAMPLES = 8


def check_bfloat16(kernels: Kernels, work: Work, batch: Batch) -> None:
    """Times the forward pass in both types. One layer would miss what all the casts cost."""
    values: list[Any] = [item.value for item in work.items]
    if any(spans_processes(a := value.get()) and not a.is_fully_replicated for value in values):
        return  # all processes would have to take part, and some may remember a timing
    whole, layout, arrays = Packed.of(replace(batch, target=None)), Layout(work), alone(values)
    sample = Packed([a[:_TRIAL_EXAMPLES] if a.ndim else a for a in whole.arrays], whole.layout)

    def trial(precision: str) -> Callable[[], Any]:
        @jax.jit
        def forward(arrays: Any, packed: Packed) -> Any:
            cast = layout.cast(arrays, precision)
            output = run_in(precision, work.layer, cast, packed.unpack(), None)[0]
            return [leaf for leaf in leaves_in(output) if isinstance(leaf, jax.Array)]

        return lambda: lambda: jax.block_until_ready(forward(arrays, sample))

    shapes = [array.shape for array in arrays]
    sizes = [tuple(map(kernels.roughly, array.shape)) for array in sample.arrays]
    device = jax.local_devices()[0].device_kind
    task = f"jax {jax.__version__} on {device}: values of {shapes} on inputs of about {sizes}"
    kernels.check_precision(task, {name: trial(name) for name in ("float32", "bfloat16")})
