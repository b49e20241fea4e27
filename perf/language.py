"""SmolLM2 with LoRA on its queries and values, on one text of 512 tokens."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import unifreeze as uf
from perf import workloads
from perf.contenders import Contender, ExpertSteps, Group, Steps, TrainerSteps, Training
from unifreeze.bench._timing import Footprint

SOURCE, TOKENS, RANK, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 512, 8, 1e-4
LOAD_PEAK = 1.5  # times the model's own size


class Loaded(NamedTuple):
    weights: int  # bytes
    peak: int | None  # by which loading made the process grow
    logits: NDArray[Any]


def steps(engine: str) -> Group:
    """A side is "peft", or ours with a `dtype`. PEFT runs on torch, whatever the engine."""
    rng = np.random.default_rng(0)
    batches = [(ids, ids) for ids in rng.integers(0, 49152, (4, 1, TOKENS))]
    start = {
        f"model.layers.{layer}.self_attn.{name}.lora_A.weight": rng.normal(0, 0.02, (RANK, 576))
        for layer in range(30)
        for name in ("q_proj", "v_proj")
    }

    def make(who: Any, what: str) -> Contender:
        if who == "peft":
            from perf.baselines import on_peft

            loop = on_peft.CausalLoop(SOURCE, start, LR)  # whose counts compare within torch only
            return ExpertSteps(loop, batches, engine) if engine == "torch" else Steps(loop, batches)
        block = uf.load(SOURCE, engine=engine, dtype=who)
        workloads.assigned(uf.recipes.lora(block, ["*.q_proj", "*.v_proj"], rank=RANK), start)
        trainer = uf.Trainer(block, loss="causal_lm", optimizer=uf.optim.AdamW(LR))
        return TrainerSteps(Training(block, trainer), batches)

    return Group(f"SmolLM2-135M, rank {RANK}, {TOKENS} tokens", make, 40)


def loaded(engine: str, dtype: str) -> Loaded:
    """In a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        return apart.submit(_load_here, engine, dtype).result()


def _load_here(engine: str, dtype: Any) -> Loaded:
    uf.build(uf.nn.Linear(1, 1), engine=engine)  # the engine's own start is no part of it
    memory = Footprint()
    block = uf.load(SOURCE, engine=engine, dtype=dtype)
    peak, weights = memory.peak(), sum(v.size * v.dtype.itemsize for v in block.parameters())
    return Loaded(weights, peak, block.predict(np.arange(16)[None]))
