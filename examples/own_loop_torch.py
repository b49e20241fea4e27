"""Your own PyTorch loop: train a new head, then release one more layer."""

import torch
from torch import nn

import unifreeze as uf


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU())
        self.body = nn.Sequential(nn.Linear(16, 16), nn.ReLU())
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.body(self.stem(x)))


torch.manual_seed(0)
x = torch.randn(64, 8)
y = (x[:, 0] > 0).long()

model = Net()  # stands in for a pretrained model
block = uf.wrap(model, was_loaded=True, new="head")
optimizer = uf.optim.AdamW(lr=0.02).build(block)  # a torch optimizer that follows the policy

with uf.audit(block, fail_on=("moved", "stuck")):
    model.train()  # the frozen BatchNorm keeps its statistics
    for step in range(40):
        if step == 20:
            block.unfreeze("body")
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

print(block.summary())
