"""The step part of the conformance suite."""

from typing import Any

import numpy as np
import pytest

import unifreeze as uf
from unifreeze.testing._suite import Suite, arrays_of, changed


class StepConformance(Suite):
    """Tests of a backend's runner. Derive a `Test...` class with `engine` and both factories."""

    def make_model(self) -> Any:
        """A new native model, smooth and without dropout, whose output uses every value."""
        raise NotImplementedError("Define make_model(self), which returns a new native model.")

    def make_inputs(self) -> Any:
        """One batch for that model, as a NumPy array. The model must return one array."""
        raise NotImplementedError("Define make_inputs(self), which returns one batch.")

    def _start(self, optimizer: Any) -> tuple[uf.Block, uf.Trainer, Any, Any]:
        block, x = uf.wrap(self.make_model()), self.make_inputs()
        y = np.random.default_rng(0).normal(size=block.predict(x).shape).astype("float32")
        block.freeze().set_trainable(dict.fromkeys(block.get_trainable(), True))  # pins the norms
        return block, uf.Trainer(block, loss="mse", optimizer=optimizer), x, y

    def test_the_loss_is_that_of_the_prediction_and_evaluating_changes_nothing(self) -> None:
        block, trainer, x, y = self._start(uf.optim.SGD())
        before, expected = arrays_of(block), np.mean((block.predict(x) - y) ** 2)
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
            size, losses = float(np.linalg.norm(gradient)), []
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
