"""One JAX process trains over all its devices, and keeps the user's own sharding."""

import pickle

import pytest

import forked
import unifreeze as uf
from support import assert_close, scenarios

SCRIPT = """
import pickle, sys, pathlib, jax, unifreeze as uf
from jax.sharding import NamedSharding, PartitionSpec
from support import scenarios

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
folder, results = pathlib.Path(sys.argv[1]), {}
own = NamedSharding(jax.make_mesh((2,), ("model",)), PartitionSpec("model"))
for name in ("plain", "sharded", "placed"):
    net = uf.build(scenarios.SPEC, engine="jax", device="cpu:1" if name == "placed" else None)
    for path in ("a.weight", "b.weight") if name == "sharded" else ():
        value = net[path]._use.value
        value.set(jax.device_put(value.get(), own))
    results[name] = scenarios.fitting(lambda: net, 0, 1, folder / name)
    shardings = [net[path].native[...].sharding for path in ("a.weight", "b.weight", "fc.bias")]
    assert [len(each.device_set) for each in shardings] == [1 if name == "placed" else 2] * 3
    assert name != "sharded" or shardings[:2] == [own, own], shardings
(folder / "results").write_bytes(pickle.dumps(results))
"""


def test_two_devices_train_like_one(tmp_path):
    pytest.importorskip("jax")
    forked.output_of(SCRIPT, tmp_path, folder=tmp_path)
    alone = scenarios.fitting(lambda: uf.build(scenarios.SPEC, engine="jax"), 0, 1, tmp_path)
    for results in pickle.loads((tmp_path / "results").read_bytes()).values():
        assert_close(results, alone, 1e-5)
