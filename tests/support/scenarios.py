"""Training scripts that must give the same results in one process and in several.

Run as a program, it is one of the processes: scenarios.py ENGINE FOLDER [torch wrapper...]
"""

import os
import pickle
import sys
from contextlib import redirect_stderr
from pathlib import Path

import numpy as np

import unifreeze as uf
from unifreeze import nn

RNG = np.random.default_rng(0)
# 13 examples in batches of 6 leave a last batch of one, and so a process without any.
IDS, LABELS = RNG.integers(0, 9, (13, 4)), RNG.integers(0, 3, 13)
LABELS[2] = -100
SPEC = nn.Sequential(
    embed=nn.Embedding(9, 6),
    pool=nn.Pool("mean"),
    a=nn.Linear(6, 8),
    act=nn.Tanh(),
    b=nn.Linear(8, 8),
    fc=nn.Linear(8, 3),
)


def values(net):
    return {p.path: p.numpy() for p in net.parameters()}


def trainer_for(net, **options):
    return uf.Trainer(net, optimizer=uf.optim.AdamW(0.02, weight_decay=0.1, eps=1e-4), **options)


def unfreezing(make, rank, size, folder):
    """A layer is unfrozen in mid-run, with each process bringing its own, unequal, batches."""
    net = make().freeze("embed", "a")
    trainer, losses = trainer_for(net, clip_norm=0.2), []
    with uf.audit(net, fail_on=("moved",)):
        for step in range(6):
            if step == 3:
                net.unfreeze("a").freeze("b")
            count = 6 + step % 2
            losses.append(float(trainer.step(IDS[:count][rank::size], LABELS[:count][rank::size])))
    return values(net) | trainer.grad_norms() | {"losses": losses, "out": net.predict(IDS)}


def fitting(make, rank, size, folder):
    """A schedule, rows, the cache, validation and a checkpoint."""
    net = make()
    stages = {0: uf.Policy().freeze("embed", "a"), 3: uf.Policy().unfreeze("embed", rows=[1, 7])}
    trainer = trainer_for(net, schedule=uf.Schedule(stages))
    options = {"batch_size": 6, "validation": (IDS[:7], LABELS[:7]), "progress": True}
    history = trainer.fit((IDS, LABELS), epochs=3, **options)
    cached = "cached" in trainer.plan
    history += trainer.fit((IDS, LABELS), **options)
    trainer.save(folder / "run")
    trainer.restore(folder / "run")
    history += trainer.fit((IDS, LABELS), **options)
    metrics = [list(epoch.values()) for epoch in history]
    return values(net) | {"metrics": metrics, "cached": cached, "summary": len(str(net.summary()))}


def controls(make, rank, size, folder):
    """Accumulation against joined batches, and metrics, stopping and logs across processes."""
    uneven = np.where(np.isin(np.arange(13), [0, 1, 2, 3, 4, 9]), -100, LABELS)
    piled, joined = make(), make()
    trainer_for(joined, clip_norm=0.2).fit((IDS, uneven), batch_size=8, epochs=2, shuffle=False)
    ranked = {"ranked": lambda outputs, y: float(outputs[:, 0] @ np.arange(len(y)) + y.sum())}
    trainer = trainer_for(piled, clip_norm=0.2, accumulate=4, metrics=ranked)
    history = trainer.fit(
        (IDS, uneven),
        batch_size=2,
        epochs=5,
        shuffle=False,
        validation=(IDS[:7], LABELS[:7]),
        log=folder / "log",
        callbacks=[lambda epoch: epoch["epoch"] == 2 and rank == size - 1 and trainer.stop()],
    )
    gap = max(abs(piled[path].numpy() - array).max() for path, array in values(joined).items())
    assert gap < 1e-5, gap
    return values(piled) | {"metrics": [list(epoch.values()) for epoch in history]}


def parts(make, rank, size, folder):
    """The parts of a loss, where processes have unequal shares and one has no example."""

    def loss(outputs, y):
        gap, size = uf.ops.square(outputs - y["near"]), uf.ops.abs(outputs)
        return {"loss": gap + size, "gap": gap, "size": size}

    data = IDS[:7], {"near": IDS[:7, :3] / 9}
    (epoch,) = trainer_for(make(), loss=loss, accumulate=2).fit(data, batch_size=3, validation=data)
    assert abs(epoch["val_gap"] + epoch["val_size"] - epoch["val_loss"]) < 1e-5
    return epoch


def sequences(make, rank, size, folder):
    """Texts of several widths, through a frozen prefix that is cached."""
    lengths = [3, 20, 5, 2, 18, 4, 7, 3, 30, 6, 2, 5, 4]
    ids = [np.resize(row, length) for row, length in zip(IDS, lengths, strict=True)]
    texts = uf.data.Sequences(input_ids=ids, labels=LABELS)
    net = make().freeze("embed")
    history = trainer_for(net).fit(texts, epochs=2, batch_size=6, validation=texts[:6])
    return values(net) | {"metrics": [list(epoch.values()) for epoch in history]}


def resume(engine, folder):
    """The last epoch of `fitting` again, from its checkpoint."""
    net = uf.build(SPEC, engine=engine, seed=5)
    trainer = trainer_for(net)
    trainer.restore(folder / "run")
    trainer.fit((IDS, LABELS), batch_size=6)
    return values(net)


def moving_statistics(engine, rank, size):
    spec = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 3))
    net = uf.build(spec, engine=engine, seed=rank)  # the first process's values must win
    trainer_for(net.freeze("0")).fit((IDS[:12] / 9, LABELS[:12]), batch_size=6)
    return values(net)


def faults(make, rank, size):
    messages = []
    batches = [(IDS[:2], LABELS[:2])]
    for prepare, data in (
        (lambda net: net.freeze("a"), batches),
        (uf.Block.freeze, batches),
        (None, batches * (1 + rank)),
    ):
        net = make()
        trainer = trainer_for(net)
        trainer.fit(batches)
        if prepare and rank:
            prepare(net)
        try:
            trainer.fit(data)
        except uf.UnifreezeError as error:
            messages.append(f"{type(error).__name__}: {error}")
    return messages


def torch_extras(make, wrapper, rank):
    """In the user's own loop: DDP reports what it cannot follow, and FSDP2 follows."""
    import torch

    net = make("a")
    model, results = net.native, {}
    if wrapper == "fsdp":
        net.freeze("embed").unfreeze("embed", rows=[1, 7])
    optimizer = uf.optim.AdamW(0.02, weight_decay=0.1).build(net)
    before = values(net)
    for step in range(2):
        if step:
            with torch.no_grad():
                model(torch.tensor(IDS))  # leaves FSDP2 unsharded
            net["a.weight"].unfreeze()
        try:
            model(torch.tensor(IDS[rank::2])).square().mean().backward()
        except uf.PolicyError as error:
            return {"error": str(error)}
        optimizer.step()
    for path in ("embed.weight", "a.weight", "a.bias"):
        results[path] = (net[path].numpy() != before[path]).reshape(len(before[path]), -1).any(1)
    return results


def bytes_sent(make):
    """What torch hands to its collectives in one step, by policy."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    sent, sizes = {}, []

    class Counting(TorchDispatchMode):
        """Sees each call as it is made. A profiler may stop before gloo's thread has told it."""

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.c10d.allreduce_.default:
                sizes.extend(tensor.nbytes for tensor in args[0])
            return function(*args, **(kwargs or {}))

    policies = {"all": uf.Policy(), "head": uf.Policy().freeze().unfreeze("fc")}
    policies["rows"] = uf.Policy().freeze().unfreeze("embed", rows=[1, 7])
    for name, policy in policies.items():
        trainer = trainer_for(make().apply_policy(policy))
        for _ in range(2):  # DDP settles its buckets in its first steps
            trainer.step(IDS, LABELS)
        sizes.clear()
        with Counting():
            trainer.step(IDS, LABELS)
        sent[name] = sum(sizes)
    return sent


def join(engine):
    """What a user's script does first. Gives this process's rank and their number."""
    if engine == "jax":
        import jax

        address, rank = os.environ["COORDINATOR"], int(os.environ["RANK"])
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    if engine == "mxnet":  # the scheduler numbers the workers; a server ends in the import
        from unifreeze_mxnet import backend

        return backend.runner.peers(start=True).rank, 2
    return int(os.environ["RANK"]), 2


def run_all(engine, wrapper, rank, size, folder):
    def make(*frozen):
        net = uf.build(SPEC, engine=engine)
        if frozen:
            net.freeze(*frozen)
        if wrapper is None:
            return net
        import torch
        from torch.distributed.fsdp import fully_shard

        if wrapper == "ddp":
            return uf.wrap(torch.nn.parallel.DistributedDataParallel(net.native))
        fully_shard(net.native.a)
        return uf.wrap(fully_shard(net.native))

    scenarios = unfreezing, fitting, controls, parts, sequences
    results = {f.__name__: f(make, rank, size, folder) for f in scenarios}
    if wrapper:
        results["own loop"] = torch_extras(make, wrapper, rank)
    else:
        results["statistics"] = moving_statistics(engine, rank, size)
        results["faults"] = faults(make, rank, size)
    if engine == "torch" and not wrapper:
        results["bytes"] = bytes_sent(make)
    (folder / f"rank{rank}.pickle").write_bytes(pickle.dumps(results))


def main(engine, folder, *wrappers):
    """The plain model goes first, so that it is a Trainer that makes torch's process group."""
    rank, size = join(engine)
    for wrapper in (None, *wrappers):
        own = Path(folder, wrapper or "plain")
        own.mkdir(exist_ok=True)
        with (own / f"rank{rank}.log").open("w") as log, redirect_stderr(log):
            run_all(engine, wrapper, rank, size, own)
    if engine == "torch":
        import torch

        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    if engine == "jax":
        import jax

        jax.distributed.shutdown()  # a forked process runs no exit handlers


if __name__ == "__main__":
    main(*sys.argv[1:])
