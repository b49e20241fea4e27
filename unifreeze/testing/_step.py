"""The step part of the conformance suite."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest

import unifreeze as uf
from unifreeze.testing._fixtures import Suite, arrays_of, changed


class StepConformance(Suite):
    """Tests of a backend's runner. Derive a `Test...` class with `engine` and both factories."""

    def make_model(self) -> object:
        """A new native model, smooth and without dropout, whose output uses every value."""
        raise NotImplementedError("Define make_model(self), which returns a new native model.")

    def make_inputs(self) -> Any:
        """One batch for that model, as a NumPy array. The model must return one array."""
        raise NotImplementedError("Define make_inputs(self), which returns one batch.")

    def _start(self, optimizer: Any, **options: Any) -> tuple[uf.Block, uf.Trainer, Any, Any]:
        """A new model, its trainer, and a batch of inputs and targets."""
        block = uf.wrap(self.make_model())
        x = self.make_inputs()
        y = np.random.default_rng(0).normal(size=block.predict(x).shape).astype("float32")
        block.freeze().set_trainable(dict.fromkeys(block.get_trainable(), True))  # pins the norms
        return block, uf.Trainer(block, loss="mse", optimizer=optimizer, **options), x, y

    def test_the_loss_is_that_of_the_prediction_and_evaluating_changes_nothing(self) -> None:
        block, trainer, x, y = self._start(uf.optim.SGD())
        before = arrays_of(block)
        expected = np.mean((block.predict(x) - y) ** 2)
        assert trainer.evaluate((x, y))["loss"] == pytest.approx(expected, rel=1e-4)
        assert not changed(block, before)
        assert float(trainer.step(x, y)) == pytest.approx(expected, rel=1e-4)

    def test_each_value_alone_gets_the_gradient_that_finite_differences_give(self) -> None:
        block, trainer, x, y = self._start(uf.optim.SGD(lr=1.0))
        before = arrays_of(block)
        for path in block.get_trainable():
            block.freeze().unfreeze(path)
            trainer.step(x, y)
            assert changed(block, before) == {path}
            gradient = before[path] - block[path].numpy()
            size = float(np.linalg.norm(gradient))
            losses = []
            assert trainer.grad_norms()["grad/total"] == pytest.approx(size, rel=1e-3)
            for shift in (0.01, -0.01, 0):
                block[path].assign(before[path] + shift * gradient / size)
                losses.append(np.mean((block.predict(x).astype("float64") - y) ** 2))
            assert (losses[0] - losses[1]) / 0.02 == pytest.approx(size, rel=0.02), path

    def test_values_and_rows_frozen_midway_hold_under_momentum_and_decay(self) -> None:
        block, trainer, x, y = self._start(uf.optim.AdamW(lr=0.01, weight_decay=0.1))
        trainer.step(x, y)
        first, *others = block.get_trainable()
        rows = [path for path in others if (block[path].shape or (0,))[0] > 1]
        block.freeze(first)
        for path in rows:
            block[path].freeze(rows=[0], axis=0)
        before = arrays_of(block)
        trainer.step(x, y)
        assert changed(block, before) == set(others)
        assert all(block[path].numpy()[0].tobytes() == before[path][0].tobytes() for path in rows)

    def test_a_value_released_late_takes_adams_first_step(self) -> None:
        block, trainer, x, y = self._start(uf.optim.Adam(lr=0.01))
        late = block[next(iter(block.get_trainable()))].freeze()
        for _ in range(5):
            trainer.step(x, y)
        before = late.unfreeze().numpy()
        trainer.step(x, y)
        assert np.abs(late.numpy() - before).max() == pytest.approx(0.01, rel=1e-3)

    def _gradients(self, values: dict[str, Any]) -> dict[str, Any]:
        """The gradients at these values, found by a step of plain SGD on another model."""
        block, trainer, x, y = self._start(uf.optim.SGD(lr=1.0))
        for path in block.get_trainable():
            block[path].assign(values[path])
        trainer.step(x, y)
        return {path: values[path] - block[path].numpy() for path in block.get_trainable()}

    def test_momentum_decay_and_a_groups_rate_follow_pytorchs_formula(self) -> None:
        first = next(iter(uf.wrap(self.make_model()).get_trainable()))
        optimizer = uf.optim.SGD(0.05, momentum=0.5, weight_decay=0.2, groups={first: {"lr": 0.1}})
        block, trainer, x, y = self._start(optimizer)
        kept: dict[str, Any] = {}
        for _ in range(3):
            before = arrays_of(block)
            trainer.step(x, y)
            for path, gradient in self._gradients(before).items():
                kept[path] = 0.5 * kept.get(path, 0) + gradient + 0.2 * before[path]
                expected = before[path] - (0.1 if path == first else 0.05) * kept[path]
                np.testing.assert_allclose(block[path].numpy(), expected, atol=1e-4, err_msg=path)

    def test_a_restored_run_goes_on_as_the_saved_one_does(self, tmp_path: Path) -> None:
        block, trainer, x, y = self._start(uf.optim.Adam(lr=0.1))
        other, resumed, *_ = self._start(uf.optim.Adam(lr=0.1))
        trainer.step(x, -y)
        trainer.save(tmp_path / "run")
        resumed.restore(tmp_path / "run")
        trainer.step(x, y)
        resumed.step(x, y)
        for path, array in arrays_of(block).items():
            np.testing.assert_allclose(other[path].numpy(), array, atol=1e-5, err_msg=path)

    def test_targets_that_would_broadcast_are_refused_before_any_update(self) -> None:
        block, trainer, x, y = self._start(uf.optim.SGD(lr=0.1))
        before = arrays_of(block)
        with pytest.raises(uf.DataError, match="shape"):
            trainer.step(x, np.stack([y, y]))
        assert not changed(block, before)

    def test_clipping_is_done_or_refused(self) -> None:
        try:
            block, trainer, x, y = self._start(uf.optim.SGD(lr=1.0), clip_norm=0.01)
            before = arrays_of(block)
            trainer.step(x, y)
        except uf.EngineError:
            return
        moves = [(block[path].numpy() - before[path]).ravel() for path in block.get_trainable()]
        assert np.linalg.norm(np.concatenate(moves)) == pytest.approx(0.01, rel=1e-2)

    def test_bfloat16_is_used_refused_or_explained(self) -> None:
        block, trainer, x, y = self._start(uf.optim.SGD(lr=0.0))
        exact = float(trainer.step(x, y))
        try:
            trainer = uf.Trainer(block, loss="mse", precision="bfloat16")
            rounded = float(trainer.step(x, y))
        except uf.EngineError:
            return
        assert rounded == pytest.approx(exact, rel=0.1)
        assert rounded != exact or "bfloat16" in trainer.plan
