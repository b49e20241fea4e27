"""Every comparison of the suite, with its bar. A case is named engine/group/what."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from perf.workloads import POLICIES, WORKLOADS

ENGINES = ("torch", "jax", "mxnet")


@dataclass(frozen=True)
class Case:
    """A subject and a reference, each named "who/what". Sides with one "what" run together."""

    name: str
    subject: str
    reference: str
    limit: float | None  # on the subject's time over the reference's; a peer sets no bar
    losses: int = 3  # how many of the first steps or epochs must agree
    loss_gap: float = 1e-3

    @property
    def engine(self) -> str:
        return self.name.split("/")[0]

    @property
    def group(self) -> str:
        """Cases of one engine and group share a process."""
        return self.name.split("/")[1]


def select(patterns: Sequence[str]) -> list[Case]:
    """The cases that any glob matches. A pattern also covers all below it, as "jax/mlp" does."""
    return [
        case
        for engine in ENGINES
        for case in (*_steps(engine), *_wide(engine), *_fits(engine), *_methods(engine))
        if any(fnmatchcase(case.name, p) or fnmatchcase(case.name, f"{p}/*") for p in patterns)
    ]


def _steps(engine: str) -> Iterator[Case]:
    for workload in WORKLOADS:
        limit = 1.10 if workload == "mlp" else 1.02
        for policy in POLICIES:
            name, ours = f"{engine}/{workload}/{policy}", f"unifreeze/{policy}"
            yield Case(name, ours, f"expert/{policy}", limit)
            if policy != "all":
                yield Case(f"{name}-vs-all", ours, "unifreeze/all", 1.0, losses=0)
            if workload == "resnet" and engine != "mxnet" and policy in ("all", "head"):
                # Keras adds Adam's epsilon before the bias correction, so its losses drift.
                yield Case(f"{name}-vs-keras", ours, f"keras/{policy}", None, loss_gap=1e-2)


def _wide(engine: str) -> Iterator[Case]:
    """For the gate. The small MLP's ratio on JAX moves by a tenth with the load on the host."""
    if engine == "jax":
        yield Case("jax/wide/biases", "unifreeze/biases", "expert/biases", 1.10)


def _fits(engine: str) -> Iterator[Case]:
    name, own = f"{engine}/fit", "expert/head"
    speedup = {"torch": 1.2, "jax": 1.0, "mxnet": 1.1}[engine]
    yield Case(f"{name}/epoch", "uncached/head", own, 1 / speedup, 1, 1e-4)
    speedup = 10 if engine == "torch" else 8
    yield Case(f"{name}/10-epochs", "cached/head", own, 1 / speedup, 10, 1e-4)
    if engine == "torch":
        yield Case(f"{name}/epoch-bfloat16", "bfloat16/head", own, 1 / 2, 1, 5e-2)
        for model in ("vit", "bert"):
            yield Case(f"{engine}/{model}/10-epochs", "cached/head", own, 1 / 7, 2, 1e-4)


def _methods(engine: str) -> Iterator[Case]:
    yield Case(f"{engine}/rows/vs-mask", "unifreeze/rows", "mask/rows", 1 / 10, loss_gap=1e-4)
    if engine == "torch":
        yield Case(f"{engine}/rows/vs-peft", "unifreeze/rows", "peft/rows", 1 / 5, loss_gap=1e-4)
        yield Case(f"{engine}/lora/vs-peft", "unifreeze/lora", "peft/lora", 1.0, loss_gap=1e-4)
