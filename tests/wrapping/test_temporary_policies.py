"""`temporarily` in the user's own loop."""

import numpy as np
import pytest

import unifreeze as uf
from support import assert_close, changed, values, vectors
from support.natives import on

IN_PLACE = ["torch-module", "mxnet-block", "mxnet-hybrid", "mxnet-symbol"]


@on()
def test_the_earlier_state_comes_back_even_after_an_error(flavour):
    block = flavour.wrap(was_loaded=True, new=flavour.at("head"))
    block.freeze(flavour.at("head"), rows=[0], axis=0)
    before = [(p.reason, p.frozen, p.trainable_rows) for p in block.parameters()]
    policy = uf.Policy().unfreeze().freeze(flavour.at("head"))
    with pytest.raises(KeyError), block.temporarily(policy):
        assert {p.path for p in block.parameters() if p.frozen} == flavour.paths(block, "head")
        raise KeyError
    assert [(p.reason, p.frozen, p.trainable_rows) for p in block.parameters()] == before


def pieces(flavour, block):
    """The three moments of a step, apart."""
    model, (x, y) = block.native, vectors()
    optimizer = uf.optim.Adam(lr=0.1).build(block)
    if flavour.engine == "torch":
        import torch

        def forward():
            optimizer.zero_grad()
            return torch.nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y))

        return forward, lambda loss: loss.backward(), optimizer.step
    import mxnet as mx

    def forward():
        with mx.autograd.record():
            return mx.gluon.loss.SoftmaxCrossEntropyLoss()(model(mx.nd.array(x)), mx.nd.array(y))

    return forward, lambda loss: loss.backward(), lambda: optimizer.step(len(x))


@on(IN_PLACE)
@pytest.mark.parametrize("moment", ["before backward", "before the update"])
def test_a_pending_step_ends_as_if_nothing_had_been_frozen(flavour, moment):
    def run(interrupt):
        block = flavour.wrap()
        forward, backward, update = pieces(flavour, block)

        def pause(now):
            if interrupt and now == moment:
                with block.temporarily(uf.Policy().freeze()):
                    block.predict(vectors(seed=1)[0])

        for _ in range(2):
            loss = forward()
            pause("before backward")
            backward(loss)
            pause("before the update")
            update()
        return values(block)

    assert_close(run(True), run(False), 1e-6)


@on([*IN_PLACE, "jax-nnx"])
def test_a_paused_layer_keeps_its_momentum_through_steps_of_the_others(flavour):
    # With momentum 1 and no other change, a kept buffer doubles the step and a fresh one does not.
    how = "trainer" if flavour.engine == "jax" else "built"
    block = flavour.wrap()
    step = flavour.stepper(block, how, uf.optim.SGD(lr=1e-3, momentum=1.0))
    path, start = min(flavour.paths(block, "head")), values(block)
    step()
    first = values(block)
    with block.temporarily(uf.Policy().freeze(flavour.at("head"))):
        step()
    assert path not in changed(block, first)
    step()
    once = first[path] - start[path]
    np.testing.assert_allclose(block[path].numpy() - first[path], 2 * once, rtol=0.05, atol=2e-6)
