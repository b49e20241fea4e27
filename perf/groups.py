"""How the sides of each group of cases are made."""

import importlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import unifreeze as uf
from perf import language, sequences, workloads
from perf.baselines import Job, loop_for, numbered
from perf.cases import CAP, JAX_LIBRARIES
from perf.contenders import (
    EPOCHS,
    FIT_LR,
    Batches,
    Contender,
    Epochs,
    ExpertSteps,
    Group,
    Plain,
    Steps,
    WholeFits,
)
from perf.faults import pack_without_size, steps_with
from perf.workloads import Workload

# The size of a batch, the batches in an epoch, and those in one sample of the baseline.
FIT_SIZES = dict.fromkeys(("fit", "fit-128", "fit-224"), (16, 20, 10))
FIT_SIZES |= {"fit-160": (32, 20, 10), "gate": (8, 12, 4)}
# The gate's batches in an epoch, and its seconds of sampling. A ratio near 1 needs many short
# samples, while torch's kernels need an epoch long enough to repay them.
_GATE_FITS = {"torch": (12, 19), "jax": (4, 10), "mxnet": (8, 15)}
TABLE, TRAINABLE_ROWS = (30522, 768), 64


def group_named(name: str, engine: str, folder: Path, fault: str | None) -> Group:
    """`folder` is for files that last as long as the group."""
    if name in workloads.WORKLOADS:
        return steps(workloads.WORKLOADS[name](folder), engine, fault)
    if name == "wide":
        wide = steps(workloads.mlp(folder, depth=8, width=512), engine, fault)
        return replace(wide, seconds=5, units=2)
    if name == "rows":
        return rows(engine, fault)
    if name == "lora":
        return lora(folder, fault)
    if name == "language":
        return language.steps(engine)
    if name == "long-text":
        return sequences.long_text(engine, folder)
    if name.startswith(("fit", "gate")):
        return resnet_fits(name.removesuffix(CAP), engine, folder, fault)
    if engine == "jax" and name in (*JAX_LIBRARIES, "search"):
        return importlib.import_module("perf.jax_loops").group_named(name, folder)
    if name == "stacked":
        return importlib.import_module("perf.stacked").group()
    from perf import any_loop, first_run, searching  # which import torch

    if name in ("distil", "dpo"):
        return importlib.import_module("perf.towers").group_named(name)
    if name.startswith("text-"):
        return importlib.import_module("perf.text").group_named(name)
    if name in ("views", "crops", "fresh"):
        return importlib.import_module("perf.augmentation").group_named(name, folder)
    if name == "first":
        return first_run.group()
    return searching.group() if name == "search" else any_loop.group_named(name, engine, folder)


def steps(workload: Workload, engine: str, fault: str | None = None) -> Group:
    batches = _batches(workload)

    def make(who: str, policy: str) -> Contender:
        def make_block() -> uf.Block:
            return workload.build(engine).apply_policy(workload.policy(policy))

        job = workload.job(policy)
        if who == "expert":
            return ExpertSteps(loop_for(engine, job), batches, engine)
        if who == "plain":
            return Plain(steps_with(None, make_block, job, batches))
        if who == "keras":
            return Steps(loop_for("keras", job), batches)
        return steps_with(fault, make_block, job, batches)

    if workload.name != "mlp":
        return Group(_setting(*batches[0]), make, 18)
    # JAX overlaps small steps. Their ratio is noisy, and depends on how many a sample has.
    seconds, units = (9, 8) if engine == "jax" else (4, None)
    return Group(_setting(*batches[0]), make, seconds, detour=True, units=units)


def rows(engine: str, fault: str | None = None, shape: tuple[int, int] = TABLE) -> Group:
    chosen = sorted(np.random.default_rng(0).choice(shape[0], TRAINABLE_ROWS, False).tolist())
    workload = workloads.table(chosen, shape)
    batches = _batches(workload)
    # Under a gradient mask weight decay would move the frozen rows, so neither side has any.
    job = Job("table", workload.weights, "embed.weight".__eq__, workload.lr, 0.0, chosen)

    def make_block() -> uf.Block:
        return workload.build(engine).freeze().unfreeze("embed", rows=chosen)

    def make(who: str, what: str) -> Contender:
        if who == "mask":
            return Steps(loop_for(engine, job), batches)
        if who == "peft":
            return Steps(_baseline("peft").trainable_tokens(job), batches)
        return steps_with(fault, make_block, job, batches)

    return Group(f"{len(chosen)} rows of {shape}, {_setting(*batches[0])}", make, 3)


def lora(folder: Path, fault: str | None = None) -> Group:
    workload, rng = workloads.transformer(folder), np.random.default_rng(0)
    batches, job = _batches(workload), replace(workload.job("head"), lr=1e-3)
    start = {
        f"{layer}.attention.self.{target}.lora_A.weight": rng.normal(0, 0.05, (8, 384)).astype("f")
        for layer in numbered(workload.weights, "base.encoder.layer")
        for target in ("query", "value")
    }

    def make_block() -> uf.Block:
        block = uf.recipes.lora(workload.build("torch"), ["*.query", "*.value"], rank=8, alpha=16)
        return workloads.assigned(block, start)

    def make(who: str, what: str) -> Contender:
        if who == "peft":
            return Steps(_baseline("peft").lora(job, folder, start), batches)
        return steps_with(fault, make_block, job, batches)

    return Group(f"rank 8, {_setting(*batches[0])}", make, 6)


def resnet_fits(name: str, engine: str, folder: Path, fault: str | None = None) -> Group:
    """Head-only fits. A side's "what" is "head", or in the gate the size of the images."""
    workload, (size, count, sampled) = workloads.resnet(folder), FIT_SIZES[name]
    usual = int(name.partition("-")[2] or workloads.PIXELS)
    if name == "gate":
        count, seconds = _GATE_FITS[engine]
    if fault == "packing" and engine == "torch":
        pack_without_size()
    options: dict[str, Any] = {
        "uncached": {"cache": "off"},
        "plain": {"cache": "off"},
        "bfloat16": {"cache": "off", "precision": "bfloat16"},
    }

    def make(who: str, what: str) -> Contender:
        inputs = partial(workloads.images, pixels=usual if what == "head" else int(what))
        data = replace(workload, inputs=inputs).data(size * count)
        if who == "expert":
            job = replace(workload.job("head"), lr=FIT_LR)
            batch = [(data[0][:size], data[1][:size])]

            def counted() -> Contender:
                return ExpertSteps(loop_for(engine, job), batch, engine)

            return Epochs(loop_for(engine, job), data, size, sampled, counted)
        block = workload.build(engine).apply_policy(workload.policy("head"))
        trainer = uf.Trainer(block, optimizer=uf.optim.AdamW(FIT_LR), **options.get(who, {}))
        fits = WholeFits(trainer, data, size, {"cached": EPOCHS, "twice": 2}.get(who, 1))
        return Plain(fits) if who == "plain" else fits

    if name == "gate":
        return Group(f"{count} batches of {size} images", make, seconds, warm_runs=1)
    setting = f"inputs of {(size * count, 3, usual, usual)} in batches of {size}"
    return Group(setting, make, 0, warm_runs=1)


def _batches(workload: Workload) -> Batches:
    return [workload.data(workload.batch_size, seed) for seed in range(8)]


def _setting(x: Any, y: Any) -> str:
    return f"inputs of {(x['input_ids'] if isinstance(x, dict) else x).shape}"


def _baseline(name: str) -> Any:
    return importlib.import_module(f"perf.baselines.on_{name}")
