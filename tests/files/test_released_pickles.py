"""What release 0.1 pickled opens, whichever private modules have moved since."""

import pickle
import re

import numpy as np
import pytest

import unifreeze as uf
from support import changed, mlp_spec, values, vectors
from support.files import FIXTURES, some_engine
from unifreeze.testing._fixtures import need_engine

PICKLES = FIXTURES / "pickles-v1"
MODELS = [f"{sort}-{e}" for sort in ("built", "lora", "wrapped") for e in ("torch", "jax", "mxnet")]
MODELS += ["linen-jax", "equinox-jax"]
LATE = FIXTURES / "pickles-v1-late"  # by then most modules had moved into folders
FILES = [folder / name for folder in (PICKLES, LATE) for name in MODELS]


def opened(name, folder=PICKLES):
    if name.endswith("-jax") and hasattr(pytest.importorskip("flax.nnx").Variable, "get_raw_value"):
        folder /= "flax-0.12.8"  # which cannot open the variables that Flax 0.12.0 pickled
    return pickle.loads((folder / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize(
    "file", [*FILES, PICKLES / "symbol-mxnet"], ids=lambda file: f"{file.parent.name}/{file.name}"
)
def test_a_model_opens_with_its_state_and_stays_frozen(file, request):
    need_engine(file.name.partition("-")[2], request.config)
    saved = opened(file.name, file.parent)
    block, before = saved["block"], values(saved["block"])
    assert block.get_trainable() == saved["flags"]
    assert [p.reason for p in block.parameters()] == saved["reasons"]
    assert saved["parameter"].path == block.parameters()[0].path
    np.testing.assert_allclose(block.predict(saved["x"]), saved["output"], atol=1e-5)
    trainer = uf.Trainer(block, optimizer=uf.optim.AdamW(0.01, weight_decay=0.1))
    trainer.step(saved["x"], saved["y"])
    assert changed(block, before) == set(before) - set(saved["frozen"])
    for path, rows in saved["flags"].items():
        if isinstance(rows, list):
            moved = (block[path].numpy() != before[path]).reshape(len(before[path]), -1).any(1)
            assert np.flatnonzero(moved).tolist() == rows
    again = pickle.loads(pickle.dumps(opened(file.name, file.parent)))
    assert again["block"].get_trainable() == saved["flags"]


def test_a_jax_partition_opens():
    ufj = pytest.importorskip("unifreeze_jax", exc_type=ImportError)
    whole = ufj.combine(*opened("partition-jax"))
    np.testing.assert_equal(values(uf.wrap(whole)), values(opened("linen-jax")["block"]))


def test_the_states_of_a_gluon_trainer_open(request):
    need_engine("mxnet", request.config)
    trainer = uf.optim.AdamW().build(opened("wrapped-mxnet")["block"])
    trainer.load_states(str(PICKLES / "trainer-mxnet.states"))
    assert trainer.optimizer.steps == 1


def test_a_policy_a_schedule_and_an_optimizer_open():
    biases = uf.role("bias") & ~uf.select("a")
    policy = uf.Policy().freeze().unfreeze(biases, re.compile("^fc")).unfreeze("a.weight", rows=[1])
    assert opened("policy") == policy
    assert opened("schedule").at(2) == policy.unfreeze("b")
    net = uf.build(mlp_spec(), engine=some_engine())
    before = values(net)
    uf.Trainer(net, optimizer=opened("optimizer"), schedule=opened("schedule")).step(*vectors())
    assert changed(net, before) == {"a.weight", "fc.weight"}  # the biases have a rate of zero
