"""`assert_engines_agree` passes where engines agree, and else names the first difference."""

import numpy as np
import pytest

import unifreeze as uf
from support import conv_spec, images, mlp_spec, vectors
from unifreeze import nn
from unifreeze.testing import _agreement, assert_engines_agree


def spoilt(change):
    """Makes the last engine's model differ."""

    def make(engine):
        block = uf.build(mlp_spec(), engine=engine).freeze("a")
        if engine == uf.engines()[-1]:
            change(block)
        return block

    return make


def test_engines_agree_on_norms_rows_and_momentum():
    def make(engine):
        return uf.build(conv_spec(), engine=engine).freeze("stem").freeze("fc.weight", rows=[1])

    assert_engines_agree(make, images(), optimizer=uf.optim.SGD(0.1, momentum=0.9))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b: b.freeze("b"), r'"b\.weight" differs before the first step: .* it is frozen'),
        (lambda b: b.freeze("fc.bias", rows=[0]), r"trainable in rows \[1, 2\]"),
        (lambda b: b.replace("b", nn.Identity()), r'"b\.weight" differs .* it is missing'),
        (lambda b: b["a.bias"].assign(np.ones(8)), r'"a\.bias" differs before the first step: by'),
        (lambda b: b["fc.bias"].assign(np.full(3, np.nan)), "by nan"),
        (lambda b: b.replace("act", nn.ReLU()), "The loss differs at step 1"),
    ],
)
def test_the_first_difference_is_named(change, message):
    with pytest.raises(AssertionError, match=message):
        assert_engines_agree(spoilt(change), vectors())


def test_a_difference_that_comes_late_is_named_with_its_step():
    engines = iter(range(100))

    def rate(step):
        return 0.1 * next(engines) if step == 1 else 0.1

    with pytest.raises(AssertionError, match=r'"b\.weight" differs after step 2'):
        assert_engines_agree(spoilt(id), vectors(), optimizer=uf.optim.SGD(rate))


def test_a_model_of_one_engine_and_a_lone_engine_do_not_pass(monkeypatch):
    block = uf.build(mlp_spec(), engine=uf.engines()[0])
    with pytest.raises(uf.UnifreezeError, match="must give a Block on"):
        assert_engines_agree(lambda engine: block, vectors())
    monkeypatch.setattr(_agreement, "engines", lambda: [block.engine])
    with pytest.raises(pytest.skip.Exception, match="two engines"):
        assert_engines_agree(lambda engine: block, vectors())
