"""A `Trainer` on the device of `--uf-device`, against the same run on the CPU with no cache."""

import numpy as np

import unifreeze as uf
from support import assert_close, changed, conv_spec, images, mlp_spec, values, vectors


def test_a_cached_fit_ends_as_on_the_cpu_and_moves_no_frozen_bit(uf_engine, uf_device):
    def fitted(device, cache):
        block = uf.build(conv_spec(), engine=uf_engine, device=device).freeze("stem", "middle")
        before = values(block)
        trainer = uf.Trainer(block, optimizer=uf.optim.SGD(0.1), cache=cache)
        trainer.fit(images(), epochs=3, batch_size=4)
        assert {path.split(".")[0] for path in changed(block, before)} == {"hidden", "fc"}
        return values(block)

    assert_close(fitted(uf_device, cache := uf.Cache()), fitted("cpu", "off"), 1e-4)
    assert (cache.hits, cache.misses) == (16, 8)


def test_adapters_that_train_on_the_device_load_on_the_cpu(uf_engine, uf_device, tmp_path):
    block = uf.build(mlp_spec(), engine=uf_engine, device=uf_device).freeze()
    uf.recipes.lora(block, ["b"], rank=2)
    x, y = vectors()
    before = block.predict(x)
    uf.Trainer(block, optimizer=uf.optim.SGD(0.5)).step(x, y)
    block.save(file := tmp_path / "model.safetensors")
    again = uf.load(file, engine=uf_engine, device="cpu")
    np.testing.assert_allclose(again.predict(x), block.predict(x), atol=1e-5)
    assert not np.allclose(again.predict(x), before, atol=1e-5)
