"""The build part of the conformance suite."""

from pathlib import Path

import numpy as np

import unifreeze as uf
from unifreeze import nn
from unifreeze.testing._suite import Suite, arrays_of, changed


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
