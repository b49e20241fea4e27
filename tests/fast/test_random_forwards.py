"""Random `forward` programs train as they do in a plain eager loop."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import unifreeze as uf
from support.fast import WAYS, Net, assert_same, examples, own_loop, train


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def assign(net, p, q):
    p[:, 1] = q[:, 2].clone()
    return p


# Each takes two earlier results of the shape (batch, 6), and gives another.
FROZEN = [
    lambda net, p, q: net.a(p),
    lambda net, p, q: net.c(p).tanh(),
    lambda net, p, q: F.layer_norm(p + q, (6,)),
    lambda net, p, q: torch.cat([p[:, 3:], q[:, :3]], 1),
]
VIEWS = [
    lambda net, p, q: p.view_as(p),
    lambda net, p, q: p.t().t(),
    lambda net, p, q: p.detach(),
    lambda net, p, q: p.contiguous(),
    lambda net, p, q: p.t().contiguous().t(),
    lambda net, p, q: p.reshape(-1, 3, 2).flatten(1),
    lambda net, p, q: p[:, :1].expand(-1, 6),
    lambda net, p, q: torch.cat([p, q], 1).chunk(2, 1)[1],
]
WRITES = [
    lambda net, p, q: p.mul_(0.5),
    lambda net, p, q: p.add_(q.clone()),
    lambda net, p, q: F.relu(p, inplace=True),
    lambda net, p, q: (p[:, :3].neg_(), p)[1],
    lambda net, p, q: (p.chunk(2, 1)[1].add_(1), q)[1],
    assign,
]
STATE = [
    lambda net, p, q: p * (0.1 if net.calls < 5 else 1),
    lambda net, p, q: p + net.calls / 9,
    lambda net, p, q: p if net.calls % 2 else q,
    lambda net, p, q: p + torch.rand(p.shape, generator=net.generator),
    lambda net, p, q: p.flip(1) if torch.rand((), generator=net.generator) < 0.5 else p,
    lambda net, p, q: p * net.level,
    lambda net, p, q: (net.level.lerp_(p.detach().mean(0), 0.1), p)[1],
    lambda net, p, q: (net.c.bias.data.mul_(0.9), p)[1],
    lambda net, p, q: (setattr(net, "aux", p.square()), q)[1],
]
BATCHES = [
    lambda net, p, q: p - p.mean(0),
    lambda net, p, q: p / (1 + q.abs().max()),
    lambda net, p, q: p / len(p),
    lambda net, p, q: p.roll(1, 0),
    lambda net, p, q: p if q.sum() > 0.01 else -p,
]
TRAINED = [lambda net, p, q: net.b(p), lambda net, p, q: Doubled.apply(p)]
STEPS = FROZEN * 3 + VIEWS + WRITES + STATE + BATCHES + TRAINED * 2
LINES = st.tuples(st.integers(0, len(STEPS) - 1), st.integers(1, 3), st.integers(1, 4))


@settings(
    max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(LINES, min_size=2, max_size=10), st.sampled_from(WAYS), st.booleans())
def test_a_random_program_gives_the_plain_values(lines, way, all_are_used):
    def code(net, x):
        results = [x, net.a(x)]
        for step, *back in lines:
            results.append(STEPS[step](net, *(results[-min(n, len(results))] for n in back)))
        return sum(results) / len(results) if all_are_used else results[-1]

    try:
        own_loop(expected := Net(code), examples())
    except RuntimeError:  # torch refuses the program, as for a write to what autograd has saved
        return
    train(model := Net(code), examples(), way, uf.Cache())
    assert_same(model, expected, 1e-5)
