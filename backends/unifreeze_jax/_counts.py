"""What a step costs, read from the programs that it hands to XLA."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import jax

from unifreeze.backend import Cost, Meter, Value
from unifreeze_jax._checked import Checked
from unifreeze_jax._gradients import Gradients


class JaxMeter(Meter):
    """Both passes and the update are one program, so its FLOPs are counted whole."""

    def observe(self, native: Any, step: Callable[[], Any]) -> Cost:
        flops = gradient_bytes = compilations = 0
        compiled, call = _compiled(), Checked.__call__

        def watched(function: Any, *args: Any) -> Any:
            nonlocal flops, gradient_bytes, compilations
            # XLA analyses unoptimised programs on the CPU only.
            lowered, before = function.lower(*args), len(compiled)
            flops += int((lowered.cost_analysis() or lowered.compile().cost_analysis())["flops"])
            outputs = function(*args)
            compilations += len(compiled) - before
            parts = jax.tree.leaves(outputs, is_leaf=lambda part: isinstance(part, Gradients))
            gradients = jax.tree.leaves([part for part in parts if isinstance(part, Gradients)])
            gradient_bytes += sum(gradient.nbytes for gradient in gradients)
            return outputs

        def calling(program: Checked, *args: Any) -> Any:
            with patch.object(program, "_function", partial(watched, program._function)):
                return call(program, *args)

        with patch.object(Checked, "__call__", calling):
            step()
        return Cost(flops, "step FLOPs", gradient_bytes, compilations)

    def wait(self, values: Sequence[Value]) -> None:
        held: Any = values
        jax.block_until_ready([value.get() for value in held])


@cache
def _compiled() -> list[float]:
    """Grows by one with each compilation. Older JAX has no public way to remove a listener."""
    durations: list[float] = []

    def listen(event: str, seconds: float, **_: Any) -> None:
        if event.endswith("/backend_compile_duration"):
            durations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return durations
