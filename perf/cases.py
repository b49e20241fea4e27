"""Every comparison of the suite, with its bar. A case is named engine/group/what."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from perf.workloads import POLICIES, WORKLOADS
from unifreeze._machine import cpu_flags

ENGINES = ("torch", "jax", "mxnet")
# A group whose name ends so runs on the kernels of a CPU that has nothing wider than AVX2.
CAP = "-avx2"
_CAPS = ("", CAP) if platform.machine().lower() in ("x86_64", "amd64") else ("",)
DEVICE = "device"  # the group that runs with --device, and only then
GATE_PIXELS = (96, 128)
LONG_TEXT_BAR = 1.2  # on the time and the memory that one long text may add to many short ones
JAX_LIBRARIES = ("nnx", "linen", "equinox")
# The small MLP's step is mostly overhead. Each bar lies about 0.05 above the measured upper bound.
_MLP_BARS = {
    "torch": {"all": 1.20, "prefix": 1.35, "head": 1.45, "middle": 1.25, "biases": 1.25},
    "jax": {"all": 1.25, "prefix": 1.30, "head": 1.40, "middle": 1.20, "biases": 1.25},
    "mxnet": {"all": 1.10, "prefix": 1.15, "head": 1.25, "middle": 1.10, "biases": 1.10},
}
_UNCACHED_BAR = 1.05


@dataclass(frozen=True)
class Case:
    """A subject and a reference, each named "who/what". Sides with one "what" run together."""

    name: str
    subject: str
    reference: str
    limit: float | None  # on the subject's time over the reference's; a peer sets no bar
    losses: int = 3  # how many of the first steps or epochs must agree
    loss_gap: float = 1e-3
    activations: float = 1.0  # the share of the reference's activation bytes that it may keep
    joint_work: bool = False  # some gradients are worked out in the forward pass, so both add up

    @property
    def engine(self) -> str:
        return self.name.split("/")[0]

    @property
    def group(self) -> str:
        """Cases of one engine and group share a process."""
        return self.name.split("/")[1]


def select(patterns: Sequence[str]) -> list[Case]:
    """The cases that any glob matches. A pattern also covers all below it, as "jax/mlp" does."""
    core = _steps, _wide, _fits, _any_loop, _gate, _methods
    return [
        case
        for engine in ENGINES
        for family in (*core, _text, _towers, _jax_loops, _on_device)
        for case in family(engine)
        if any(fnmatchcase(case.name, p) or fnmatchcase(case.name, f"{p}/*") for p in patterns)
    ]


def _steps(engine: str) -> Iterator[Case]:
    for workload in WORKLOADS:
        for policy in POLICIES:
            name, ours = f"{engine}/{workload}/{policy}", f"unifreeze/{policy}"
            yield Case(name, ours, f"expert/{policy}", _step_bar(engine, workload, policy))
            if policy != "all":
                yield Case(f"{name}-vs-all", ours, "unifreeze/all", 1.0, losses=0)
            if engine == "torch" and workload != "mlp" and policy == "head":
                yield Case(f"{name}-vs-plain", ours, f"plain/{policy}", 1.02)
            if workload == "resnet" and engine != "mxnet" and policy in ("all", "head"):
                # Keras adds Adam's epsilon before the bias correction, so its losses drift.
                yield Case(f"{name}-vs-keras", ours, f"keras/{policy}", None, loss_gap=1e-2)


def _step_bar(engine: str, workload: str, policy: str) -> float:
    if workload == "mlp":
        return _MLP_BARS[engine][policy]
    return 1.08 if (engine, workload) == ("torch", "transformer") else 1.02


def _wide(engine: str) -> Iterator[Case]:
    """For the gate. The small MLP's ratio on JAX moves by a tenth with the load on the host."""
    if engine == "jax":
        yield Case("jax/wide/biases", "unifreeze/biases", "expert/biases", 1.10)


def _fits(engine: str) -> Iterator[Case]:
    name, own = f"{engine}/fit", "expert/head"
    yield Case(f"{name}/epoch", "uncached/head", own, _UNCACHED_BAR, 1, 1e-4)
    if engine == "torch":  # the others have no kernels to choose from
        yield Case(f"{name}/epoch-vs-plain", "uncached/head", "plain/head", 1.02, 1, 1e-4)
    yield Case(f"{name}/2-epochs-vs-uncached", "twice/head", "uncached/head", 1.02, 1, 1e-4)
    yield Case(f"{name}/10-epochs", "cached/head", own, 1 / 8, 10, 1e-4)
    if engine != "torch":
        return
    if {"avx512_bf16", "amx_bf16"} & set(cpu_flags()):  # elsewhere that type is slower
        yield Case(f"{name}/epoch-bfloat16", "bfloat16/head", own, 1 / 2, 1, 5e-2)
    for size in [size + cap for cap in _CAPS for size in ("", "-128", "-224")][1:]:
        yield Case(f"{name}{size}/epoch", "uncached/head", own, _UNCACHED_BAR, 1, 1e-4)
    yield Case(f"{name}-160/10-epochs", "cached/head", own, 1 / 8, 10, 1e-4)


def _any_loop(engine: str) -> Iterator[Case]:
    own = "expert/head"
    yield Case(f"{engine}/loader/10-fits", "cached/head", own, 1 / 8, 2, 1e-4)
    yield Case(f"{engine}/loader/second-process", "folder/head", own, 1 / 8, 1, 1e-4)
    for trains in ("head", "stem")[: 2 if engine == "torch" else 1]:
        yield Case(f"{engine}/augmented/{trains}", f"auto/{trains}", f"off/{trains}", 1.05, 1, 1e-4)
    if engine != "torch":
        return
    for model in ("resnet50", "vit", "bert", "smollm2"):
        yield Case(f"torch/{model}/own-loop", "fast/head", own, 1 / 8, 2, 1e-4)
    for model in ("resnet", "convnext"):
        for way in ("fit", "fast"):
            name = f"torch/first/{model}-{way}"
            yield Case(name, f"{way}/{model}", f"expert/{model}", 1.10, 1, 1e-4)
    yield Case("torch/views/24-epochs", "fast/head", "expert/head", 1 / 4.5, 6, 1e-4)
    yield Case("torch/crops/fresh", "fast/head", "expert/head", _UNCACHED_BAR, 6, 1e-4)
    for images in (416, 832):  # whose features take less than the cache's 256 MB, and more
        yield Case(f"torch/fresh/{images}", f"auto/{images}", f"off/{images}", None, 3, 1e-4)
    yield Case("torch/biases/own-loop", "fast/biases", "expert/biases", 1.05, 2, 1e-4, 1 / 5)
    yield Case("torch/checkpointing/own-loop", "fast/top", "expert/top", 1.05, 2, 1e-4)
    yield Case("torch/scale/10-times", "20/head", "2/head", 10 * 1.05, losses=0)
    yield Case("torch/search/vit", "search/nine", "expert/nine", 1 / 3.5, 9, 1e-3)


def _jax_loops(engine: str) -> Iterator[Case]:
    if engine != "jax":
        return
    for library in JAX_LIBRARIES:
        yield Case(f"jax/{library}/own-step", "fast/head", "expert/head", 1 / 7, 2, 1e-4)
    yield Case("jax/search/mlp", "auto/three", "off/three", 1 / 2, 3, 1e-4)
    yield Case("jax/stacked/step", "stacked/step", "unrolled/step", 1.25)
    yield Case("jax/stacked/10-epochs", "stacked/fit", "unrolled/fit", 1.25)


def _gate(engine: str) -> Iterator[Case]:
    """Short fits, which must not be slower than plain code on any machine, noise allowed for."""
    for cap in _CAPS:
        for px in GATE_PIXELS:
            yield Case(f"{engine}/gate{cap}/{px}", f"uncached/{px}", f"expert/{px}", 1.10, 1, 1e-4)


def _methods(engine: str) -> Iterator[Case]:
    yield Case(f"{engine}/rows/vs-mask", "unifreeze/rows", "mask/rows", 1 / 10, loss_gap=1e-4)
    for what in ("fit", "predict"):
        name = f"{engine}/long-text/{what}"
        yield Case(name, f"with/{what}", f"without/{what}", LONG_TEXT_BAR, losses=0)
    if engine != "mxnet":
        name, ours = f"{engine}/language", "float32/lora"
        yield Case(f"{name}/vs-peft", ours, "peft/lora", 1.0, activations=1 / 1.4, joint_work=True)
        yield Case(f"{name}/auto", "auto/lora", ours, None, loss_gap=1e-4)
    if engine == "torch":
        yield Case(f"{engine}/rows/vs-peft", "unifreeze/rows", "peft/rows", 1 / 5, loss_gap=1e-4)
        yield Case(f"{engine}/lora/vs-peft", "unifreeze/lora", "peft/lora", 1.0, loss_gap=1e-4)


def _text(engine: str) -> Iterator[Case]:
    """An epoch has 20 steps, so the 22 losses that are compared include cached steps."""
    if engine != "torch":
        return
    for model in ("minilm", "bert"):
        yield Case(f"torch/text-{model}/head", "fast/head", "expert/head", 1 / 8, 22, 1e-4)
    yield Case("torch/text-trainer/top", "callback/top", "expert/top", 1 / 3, 22)
    peft = "peft/lora"
    yield Case("torch/text-lora/vs-peft", "fast/lora", peft, 1 / 1.35, 12)
    yield Case("torch/text-chats/fast", "fast/lora", peft, 1 / 1.25, 6)
    yield Case("torch/text-chats/trainer", "trainer/lora", peft, 1 / 1.7, 6)
    yield Case("torch/text-chats-dropout/fast", "fast/lora", peft, None, 6)
    # A Trainer draws its own dropout, which shows once the adapters have left zero.
    yield Case("torch/text-chats-dropout/trainer", "trainer/lora", peft, None, 1)
    for group, what in ("unpadded", "head"), ("unpadded", "lora"), ("read", "lora"):
        yield Case(f"torch/text-{group}/{what}", f"default/{what}", f"never/{what}", 1.03, 6, 1e-4)


def _towers(engine: str) -> Iterator[Case]:
    if engine == "torch":
        yield Case("torch/distil/10-epochs", "fast/distil", "expert/distil", 1 / 2, 7, 1e-4)
        yield Case("torch/dpo/3-epochs", "fast/dpo", "expert/dpo", 1.0, 3, 1e-3)


def _on_device(engine: str) -> Iterator[Case]:
    """None has a bar, since none has been measured on an accelerator. Those round coarsely."""
    if engine == "torch":
        for what in ("head", "augmented", "distil", "dpo"):
            yield Case(f"torch/{DEVICE}/{what}", f"fast/{what}", f"expert/{what}", None, 3, 1e-2)
