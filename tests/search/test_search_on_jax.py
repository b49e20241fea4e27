"""In a search on JAX, a longer frozen prefix goes on from the entries of a shorter one."""

import numpy as np
import pytest

jax = pytest.importorskip("jax")
pytest.importorskip("flax")

import unifreeze as uf  # noqa: E402
from support import families, vectors  # noqa: E402
from unifreeze import nn  # noqa: E402
from unifreeze._cache._session import CacheSession  # noqa: E402
from unifreeze_jax._prefix._cutting import JaxprGraph  # noqa: E402


@pytest.fixture
def seen(monkeypatch):
    """For each frozen value, the examples in all the batches on which some prefix has read it."""
    counts, part = {}, JaxprGraph.part

    def count(paths, size):
        for path in paths:
            counts[path] = counts.get(path, 0) + size

    def counted(graph, nodes, inputs, outputs):
        function = part(graph, nodes, inputs, outputs)
        if outputs is graph.outputs:  # the rest of the model
            return function
        paths = [graph.items[var].path for var in graph.values_in(nodes)]

        def run(*arrays):
            jax.debug.callback(lambda: count(paths, graph._size))
            return function(*arrays)

        return run

    monkeypatch.setattr(JaxprGraph, "part", counted)
    return counts


def alone(block, data, **options):
    trainer = uf.Trainer(block, optimizer=uf.optim.AdamW(0.01), cache="off")
    return [pytest.approx(epoch, abs=1e-5) for epoch in trainer.fit(data, **options)]


@pytest.mark.parametrize("as_sequences", [False, True], ids=["arrays", "sequences"])
def test_each_frozen_layer_sees_an_example_once(as_sequences, seen, tmp_path, monkeypatch):
    families.stock(tmp_path, "bert", "sequence", num_hidden_layers=2, num_labels=3)
    data = families.inputs("bert"), np.arange(3)
    if as_sequences:
        ids = [[3, 4], [5, 6, 7], [8, 9, 3, 4, 5]]
        data = uf.data.Sequences(input_ids=ids, labels=np.arange(3))

    def make_block():
        return uf.load(tmp_path, engine="jax")

    monkeypatch.setattr(CacheSession, "_check_is_due", lambda *_: False)  # it computes hits again
    head = uf.Policy().freeze().unfreeze("classifier")
    policies = {"head": head, "block": head.unfreeze(uf.last_blocks(1))}
    options = {"validation": None, "monitor": "loss", "lrs": [0.01], "epochs": 2}
    result = uf.search(make_block, data, policies=policies, **options)
    jax.effects_barrier()
    frozen = [p.path for p in make_block().apply_policy(head).parameters() if not p.trainable]
    assert seen == dict.fromkeys(frozen, 3)
    assert result.trials[0].history == alone(make_block().apply_policy(head), data, epochs=2)


def test_a_shorter_prefix_never_serves_other_weights(seen):
    layers = {name: nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for name in "abc"}
    block = uf.build(nn.Sequential(**layers, fc=nn.Linear(5, 3)), engine="jax")
    data, cache = vectors(8), uf.Cache()

    def fit():
        uf.Trainer(block, cache=cache).fit(data, epochs=2, batch_size=4)

    block.freeze("a")
    fit()
    seen.clear()
    block.freeze("b")
    fit()  # with the check of first hits, which may go on from checked entries
    jax.effects_barrier()
    assert "a.0.weight" not in seen and seen["b.0.weight"] == 8 + 4

    block.freeze("c")["a.0.bias"].assign(np.ones(5, "float32"))
    expected = uf.Trainer(block).evaluate(data)["loss"]
    (epoch,) = uf.Trainer(block, cache=cache).fit(data, batch_size=8)
    assert epoch["loss"] == pytest.approx(expected, abs=1e-6)
    jax.effects_barrier()
    assert seen["a.0.weight"] == 8
