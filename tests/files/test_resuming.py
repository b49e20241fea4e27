"""A run that was saved and restored is the run that never stopped."""

import json
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

import forked
import unifreeze as uf
from support import assert_close, values, vectors
from support.files import bits, mlp, some_engine, state
from support.resuming import DATA, SPEC, losses, start

GO_ON = """
import json, sys
from support.resuming import losses, start
base, engine, folder = sys.argv[1:]
net, trainer = start(base, engine, seed=0)
trainer.restore(folder)
print(json.dumps(losses(trainer, 2)))
trainer.save(folder)
"""


def everything(folder):
    return {name: a.tobytes() for name, a in load_file(folder / "trainer.safetensors").items()}


def test_a_new_process_goes_on_bit_for_bit_between_two_stages(uf_engine, tmp_path):
    base = tmp_path / "base.safetensors"
    uf.build(SPEC, engine=uf_engine).save(base)
    net, whole = start(base, uf_engine)
    expected = losses(whole, 4)
    whole.save(tmp_path / "whole")
    _, stopped = start(base, uf_engine)
    first = losses(stopped, 2)
    stopped.save(tmp_path / "run")
    later = forked.output_of(GO_ON, base, uf_engine, tmp_path / "run", folder=tmp_path)
    assert first + json.loads(later) == expected
    assert everything(tmp_path / "run") == everything(tmp_path / "whole")
    assert sum(name.endswith("/exp_avg_sq") for name in everything(tmp_path / "run")) == 7
    assert state(uf.load(tmp_path / "run", engine=uf_engine, trainable="saved")) == state(net)


def test_a_run_stopped_inside_an_epoch_goes_on_from_that_batch(uf_engine, tmp_path):
    def run(stop_at=None):
        def rate(step):
            if step == stop_at:
                signal.raise_signal(signal.SIGINT)
            return 0.1

        net = mlp(uf_engine)
        return net, uf.Trainer(net, optimizer=uf.optim.SGD(lr=rate, momentum=0.9))

    (expected, whole), (_, stopped), (net, resumed) = run(), run(stop_at=4), run()
    losses(whole, 3)
    with pytest.raises(KeyboardInterrupt):
        losses(stopped, 3)
    stopped.save(tmp_path)
    resumed.restore(tmp_path)
    resumed.save(tmp_path)  # state that no step has taken up yet is saved too
    resumed.restore(tmp_path)
    assert [m["epoch"] for m in resumed.fit(DATA, epochs=2, batch_size=4)] == [2, 3]
    assert bits(net) == bits(expected)


def native_optimizer(engine):
    if engine == "torch":
        return lambda parameters: pytest.importorskip("torch").optim.RMSprop(parameters)
    if engine == "jax":
        return pytest.importorskip("optax").adam(0.01)
    return lambda parameters: pytest.importorskip("mxnet").gluon.Trainer(parameters, "adam")


@pytest.mark.parametrize("native", [False, True])
def test_a_trainer_rolls_back_to_its_own_checkpoint(uf_engine, tmp_path, native):
    net = mlp(uf_engine).freeze("a")
    trainer = uf.Trainer(net, optimizer=native_optimizer(uf_engine) if native else None)
    losses(trainer, 1)
    trainer.save(tmp_path)
    expected = losses(trainer, 1), bits(net)
    trainer.restore(tmp_path)
    assert (losses(trainer, 1), bits(net)) == expected
    net = mlp(uf_engine, seed=1)
    trainer = uf.Trainer(net, optimizer=native_optimizer(uf_engine) if native else None)
    trainer.restore(tmp_path)
    assert (losses(trainer, 1), bits(net)) == expected


@pytest.mark.parametrize(
    "optimizer", [uf.optim.Adam(0.02), uf.optim.SGD(0.1, momentum=0.9)], ids=repr
)
def test_a_run_moves_between_engines_with_its_moments(uf_engine, tmp_path, optimizer):
    source, net = mlp(some_engine()), mlp(uf_engine, seed=1)
    first, second = (uf.Trainer(block, optimizer=optimizer) for block in (source, net))
    for giver, taker in ((first, second), (second, first), (first, second)):
        losses(giver, 1)
        giver.save(tmp_path)
        taker.restore(tmp_path)
        np.testing.assert_allclose(losses(taker, 1), losses(giver, 1), atol=1e-5)
        assert_close(values(net), values(source), 1e-5)


def test_a_restore_that_does_not_fit_changes_nothing(tmp_path):
    trainer = uf.Trainer(mlp(some_engine()))
    trainer.step(*vectors())
    trainer.save(tmp_path / "run")
    net = mlp(some_engine(), seed=1).replace("fc", uf.nn.Linear(8, 2))
    net.save(tmp_path / "weights.safetensors")
    before = bits(net), state(net)
    for optimizer, source, words in [
        (None, "run", r"fc\.weight"),
        (uf.optim.SGD(), "run", "adamw, and this trainer has sgd"),
        (None, "nowhere", "holds no trainer"),
        (None, "weights.safetensors", "no run"),
    ]:
        with pytest.raises(uf.CheckpointError, match=words):
            uf.Trainer(net, optimizer=optimizer).restore(tmp_path / source)
    assert (bits(net), state(net)) == before
