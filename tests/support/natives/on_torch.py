from collections import OrderedDict

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer1 = nn.Linear(5, 6)
        self.bn = nn.BatchNorm1d(6)
        self.layer10 = nn.Linear(6, 6)
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.layer10(self.bn(self.layer1(x).tanh())).tanh())


def make(sort="module"):
    torch.manual_seed(0)
    model = Net()
    if sort == "compiled":
        torch.compiler.reset()
        return torch.compile(model, backend="eager"), None
    return (nn.DataParallel(model) if sort == "parallel" else model), None


def make_tied(sort):
    layers = {"embed": nn.Embedding(7, 4), "mid": nn.Linear(4, 4), "out": nn.Linear(4, 7, False)}
    layers["out"].weight = layers["embed"].weight
    return nn.Sequential(OrderedDict(layers)), None


def make_odd(sort):
    model = Net()
    model.count = nn.Parameter(torch.tensor([3]), requires_grad=False)
    model.spare = nn.Parameter(torch.ones(2))
    return model, None


def make_lazy(sort):
    return nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.LazyLinear(3))


def loop(sort, block, ours):
    model = block.native
    if ours:
        optimizer = ours.build(block)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)

    def step(x, y):
        model.train()
        optimizer.zero_grad(set_to_none=False)  # so that a frozen value keeps a stale gradient
        x, y = (torch.tensor(part, device=next(model.parameters()).device) for part in (x, y))
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step
