"""The build part of the conformance suite."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest

import unifreeze as uf
from unifreeze import nn
from unifreeze.testing._fixtures import Suite, arrays_of, changed


class BuildConformance(Suite):
    """Tests of a backend's builder. Derive a `Test...` class that sets `engine`."""

    def _built(self) -> uf.Block:
        body = nn.Sequential(conv=nn.Conv2d(2, 3, (4, 5), bias=False), bn=nn.BatchNorm2d(3))
        spec = nn.Sequential(body=body, flat=nn.Flatten(), norm=nn.LayerNorm(3), fc=nn.Linear(3, 2))
        return uf.build(spec, engine=self.engine)

    def test_values_have_pytorchs_paths_order_shapes_and_roles(self) -> None:
        assert [(p.path, p.shape, p.role) for p in self._built().parameters()] == [
            ("body.conv.weight", (3, 2, 4, 5), "weight"),
            ("body.bn.weight", (3,), "norm_weight"),
            ("body.bn.bias", (3,), "norm_bias"),
            ("body.bn.running_mean", (3,), "statistic"),
            ("body.bn.running_var", (3,), "statistic"),
            ("body.bn.num_batches_tracked", (), "statistic"),
            ("norm.weight", (3,), "norm_weight"),
            ("norm.bias", (3,), "norm_bias"),
            ("fc.weight", (2, 3), "weight"),
            ("fc.bias", (2,), "bias"),
        ]

    def test_a_layer_holds_the_array_that_it_was_given(self) -> None:
        table = np.arange(6, dtype="float32").reshape(3, 2)
        block = uf.build(nn.Embedding.from_pretrained(table), engine=self.engine)
        assert block["weight"].numpy().tolist() == table.tolist() and block["weight"].frozen

    def test_a_saved_model_is_built_again_bit_for_bit(self, tmp_path: Path) -> None:
        block = self._built()
        block.save(tmp_path / "model.safetensors")
        loaded = uf.load(tmp_path / "model.safetensors", engine=self.engine)
        assert loaded.was_loaded and not changed(loaded, arrays_of(block))

    def test_a_group_shares_the_blocks_in_it(self) -> None:
        base = self._built()
        whole = uf.build(nn.Sequential(base=base, top=nn.Linear(2, 2))).freeze("base.fc")
        whole["base.fc.bias"].assign(np.array([3, 4]))
        assert base["fc.bias"].frozen and base["fc.bias"].numpy().tolist() == [3, 4]

    def test_a_new_layer_is_trainable_and_leaves_the_rest(self) -> None:
        block = self._built().freeze().replace("fc", nn.Linear(3, 7))
        assert [p.shape for p in block.parameters() if not p.frozen] == [(7, 3), (7,)]

    def test_the_layers_compute_what_pytorchs_do(self) -> None:
        block = self._built()
        rng = np.random.default_rng(0)
        if block._place.backend.runner is None:
            pytest.skip("It takes the step part to run a model.")
        for value in block.parameters():
            if value.shape:
                value.assign(rng.uniform(0.5, 1.5, value.shape))
        x = rng.normal(size=(6, 2, 4, 5)).astype("float32")
        held = arrays_of(block)
        h = np.einsum("nchw,ochw->no", x, held["body.conv.weight"])
        h = (h - held["body.bn.running_mean"]) / np.sqrt(held["body.bn.running_var"] + 1e-5)
        h = h * held["body.bn.weight"] + held["body.bn.bias"]
        h = (h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + 1e-5)
        h = h * held["norm.weight"] + held["norm.bias"]
        expected = h @ held["fc.weight"].T + held["fc.bias"]
        np.testing.assert_allclose(block.predict(x), expected, atol=1e-3)

    def test_conv1d_and_group_norm_have_pytorchs_values_and_outputs(self) -> None:
        spec = nn.Sequential(conv=nn.Conv1d(2, 4, 3, stride=2, padding=1), norm=nn.GroupNorm(2, 4))
        block = uf.build(spec, engine=self.engine)
        assert [(p.path, p.shape, p.role) for p in block.parameters()] == [
            ("conv.weight", (4, 2, 3), "weight"),
            ("conv.bias", (4,), "bias"),
            ("norm.weight", (4,), "norm_weight"),
            ("norm.bias", (4,), "norm_bias"),
        ]
        if block._place.backend.runner is None:
            pytest.skip("It takes the step part to run a model.")
        rng = np.random.default_rng(0)
        for value in block.parameters():
            value.assign(rng.normal(size=value.shape))
        x = rng.normal(size=(3, 2, 5)).astype("float32")
        held = arrays_of(block)
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, 3, axis=2)[:, :, ::2]
        h = np.einsum("nclk,ock->nol", windows, held["conv.weight"]) + held["conv.bias"][:, None]
        h = h.reshape(3, 2, -1)
        h = (h - h.mean(2, keepdims=True)) / np.sqrt(h.var(2, keepdims=True) + 1e-5)
        expected = h.reshape(3, 4, 3) * held["norm.weight"][:, None] + held["norm.bias"][:, None]
        np.testing.assert_allclose(block.predict(x), expected, atol=1e-3)

    def test_a_weight_that_is_held_twice_is_one_value(self) -> None:
        try:
            block = uf.build(_Tied(), engine=self.engine)
        except uf.EngineError as error:  # `Builder.hold` is optional
            pytest.skip(str(error))
        block["first"].assign(np.array([3, 4]))
        assert block["second"].numpy().tolist() == [3, 4]


class _Tied(nn.Module):
    def __init__(self) -> None:
        self.first = self.second = nn.Weight((2,))

    def forward(self, x: Any) -> object:
        return x * self.first + self.second
