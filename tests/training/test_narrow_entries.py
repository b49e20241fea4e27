"""A frozen model's logits are not stored, on any engine. Its hidden states are."""

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, values
from unifreeze import nn, ops
from unifreeze.backend._narrowing import Flow

TOKENS, WIDTH, WORDS = 5, 8, 400


def point_of(**nodes):
    """The node that is stored for the last one. Each is given as (sources, size, work)."""
    nodes = {"x": ("", 1, 0), **nodes}
    flow = Flow(lambda n: nodes[n][0].split(), lambda n: nodes[n][1], lambda n: nodes[n][2])
    narrowing = flow.narrowing(list(nodes)[-1])
    return narrowing and narrowing.point


@pytest.mark.parametrize(
    ("before", "size", "point"),
    [
        (1, 80, "hidden"),
        (300, 20, "hidden"),
        (299, 20, None),  # a little room is not worth over a quarter of the work
        (1000, 19, None),
        (0, 80, None),  # nothing would be spared
    ],
)
def test_a_last_layer_runs_again_if_it_is_very_wide_or_wide_and_cheap(before, size, point):
    assert point_of(hidden=("x", 10, before), logits=("hidden", size, 100)) == point


def test_what_follows_the_layer_runs_again_too_unless_it_narrows_or_has_other_sources():
    model = {"hidden": ("x", 10, 100), "logits": ("hidden", 800, 100)}
    assert point_of(**model, top=("logits", 1, 0), shifted=("logits top", 800, 0)) == "hidden"
    assert point_of(**model, top=("logits", 1, 0)) is None
    assert point_of(**model, other=("x", 800, 100), both=("logits other", 800, 0)) is None
    assert point_of(**model, masked=("logits x", 800, 0)) is None
    assert point_of(**model, other=("x", 10, 100), scores=("hidden other", 800, 100)) is None


def language_model():
    return nn.Sequential(
        nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WORDS)
    )


class Pair(nn.Module):
    def __init__(self):
        self.policy, self.reference = language_model(), language_model()

    def forward(self, ids):
        ratios = ops.log_softmax(self.policy(ids), -1) - ops.log_softmax(self.reference(ids), -1)
        return ops.mean(ratios, axis=1)


def test_an_entry_is_no_larger_than_the_hidden_states(uf_engine):
    def fitted(cache):
        block = uf.build(Pair(), engine=uf_engine).freeze("reference")
        ids = np.random.default_rng(0).integers(0, WORDS, (8, TOKENS))
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=cache)
        trainer.fit((ids, ids[:, 0]), epochs=2, batch_size=4)
        return values(block)

    assert_close(fitted(cache := uf.Cache()), fitted("off"), 1e-6)
    assert (cache.hits, cache.misses) == (8, 8)
    assert 8 * TOKENS * WIDTH * 4 <= cache.nbytes < 8 * TOKENS * WIDTH * 6  # the policy's ids too


def test_a_new_width_does_not_cost_torch_a_trial_of_the_whole_layer():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    layer = torch.nn.Linear(WIDTH, WORDS)
    with uf.fast(uf.wrap(layer).freeze()):
        layer(torch.ones(2, TOKENS + 1, WIDTH))
        with FlopCounterMode(display=False) as counter:
            assert layer(torch.eye(2 * TOKENS, WIDTH).view(2, TOKENS, -1)).shape[-1] == WORDS
    assert 1 <= counter.get_total_flops() / (2 * 2 * TOKENS * WIDTH * WORDS) < 1.01
