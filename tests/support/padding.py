"""Padded batches, and a loop that holds each step's loss and gradients to the plain loop's."""

import contextlib
import copy

import pytest
import torch

import unifreeze as uf

PAD, VOCABULARY = 1, 20
LENGTHS = [3, 9, 4, 16, 5, 4, 3, 4, 7, 2, 4, 6]
# Two epochs in batches of 4. Their widths include the batch's size, 4, and the models' width, 16.
ORDERS = [[0, 1, 2, 4], [3, 5, 8, 9], [6, 7, 10, 11], [2, 0, 5, 9], [1, 3, 6, 11], [4, 8, 7, 10]]
SKIPPED, SHARED = "Linear maps run on real tokens only", "begin with are computed once"


@pytest.fixture(autouse=True)
def no_thresholds(monkeypatch):
    """Tiny layers skip too, and a short batch is split into groups."""
    monkeypatch.setattr("unifreeze_torch._prefix._padding._WORTH", {"cpu": 0})
    monkeypatch.setattr("unifreeze_torch._prefix._unpadded._GROUP_COST", 4)


def texts(beginning=()):
    generator = torch.Generator().manual_seed(0)
    drawn = (torch.randint(3, VOCABULARY - 1, (n,), generator=generator) for n in LENGTHS)
    return [[*beginning, *ids.tolist()] for ids in drawn]


def padded(rows, side="right", fill=PAD):
    rows = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(rows, True, fill, side)


def batches(side="right", beginning=(), orders=ORDERS):
    """Each batch's inputs, and the places of its examples."""
    all_texts = texts(beginning)
    for order in orders:
        rows = [all_texts[place] for place in order]
        mask = padded([[1] * len(row) for row in rows], side, 0)
        yield {"input_ids": padded(rows, side), "attention_mask": mask}, torch.tensor(order)


def steps(model, loss_of, data, around=contextlib.nullcontext):
    """The loss and the gradients of each step."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05)
    seen = []
    for number, (inputs, order) in enumerate(data):
        torch.manual_seed(number)
        optimizer.zero_grad()
        with around():
            loss = loss_of(model, inputs, order)
        loss.backward()
        gradients = {path: p.grad for path, p in model.named_parameters() if p.grad is not None}
        seen.append((loss.detach(), gradients))
        optimizer.step()
    return seen


def like_plain(model, loss_of, data, around=contextlib.nullcontext, tolerance=2e-5, **options):
    """Trains in `uf.fast` and plainly. Gives the plan, if all losses and gradients agree."""
    data = list(data)
    expected = steps(copy.deepcopy(model), loss_of, data, around)
    with uf.fast(uf.wrap(model), **options) as run:
        got = steps(model, loss_of, data, around)
    for (loss, gradients), (plain_loss, plain) in zip(got, expected, strict=True):
        largest = max(float(each.abs().max()) for each in plain.values())
        assert largest > 0
        torch.testing.assert_close(loss, plain_loss, rtol=tolerance, atol=tolerance)
        torch.testing.assert_close(gradients, plain, rtol=0, atol=tolerance * largest)
    return run.plan
