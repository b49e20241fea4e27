"""A gradual-unfreezing run with dropout, shuffling, statistics, rows and a falling rate."""

import unifreeze as uf
from support import vectors
from unifreeze import nn

DATA = vectors(12)
SPEC = nn.Sequential(
    a=nn.Linear(5, 8),
    b=nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8)),
    drop=nn.Dropout(0.3),
    fc=nn.Linear(8, 3),
)


def start(base, engine, seed=5):
    net = uf.load(base, engine=engine).replace("fc", nn.Linear(8, 3))
    stages = {1: uf.Policy().unfreeze("b"), 3: uf.Policy().unfreeze("a.weight", rows=[4, 5])}
    net.unfreeze("a.weight", rows=[1])
    optimizer = uf.optim.AdamW(lr=lambda step: 0.05 / (1 + step))
    return net, uf.Trainer(net, optimizer=optimizer, schedule=uf.Schedule(stages), seed=seed)


def losses(trainer, epochs):
    return [metrics["loss"] for metrics in trainer.fit(DATA, epochs=epochs, batch_size=4)]
