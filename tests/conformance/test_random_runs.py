"""Random models and random calls, on every engine, against a small model of the policy in NumPy.

Each engine is held to the same reference on the same seeded runs, so they agree with each other.
"""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import unifreeze as uf
from support import cast, values
from unifreeze import nn

WIDTH, RATE, MOMENTUM, DECAY = 3, 0.1, 0.5, 0.1
X, Y = np.random.default_rng(0).normal(size=(2, 8, WIDTH)).astype("float32")
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
SPECS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "batch": lambda: nn.BatchNorm1d(WIDTH),
    "layer": lambda: nn.LayerNorm(WIDTH, eps=0.1),
}
LEAVES = st.sampled_from([*SPECS, "tied"])
TREES = st.lists(LEAVES | st.lists(LEAVES, min_size=1, max_size=2), min_size=2, max_size=3)
CHOICES = st.integers(0, 1000)


class Cell:
    """One value. `free` has a flag for each element, and `axis` is that of its units' rows."""

    def __init__(self, array, name):
        self.array, self.learnable = array.astype("float64"), name not in STATISTICS
        self.free = np.ones(array.shape, bool)
        self.velocity = np.zeros_like(self.array)
        self.axis = None

    def rows(self):
        """The axis along which `free` differs, and its free rows there."""
        for axis in range(self.free.ndim) if self.free.any() and not self.free.all() else ():
            if not (rows := np.moveaxis(self.free, axis, 0).reshape(WIDTH, -1).any(1)).all():
                return axis, np.flatnonzero(rows).tolist()
        return None, None


class Runs(RuleBasedStateMachine):
    engine = None
    seen = None

    @initialize(tree=TREES)
    def build(self, tree):
        shared = uf.build(SPECS["linear"](), engine=self.engine, seed=1)
        self.layers = {}  # path: (sort, cells)

        def spec(part, path):
            if isinstance(part, str):
                self.layers[path] = (part, {})
                return nn.Sequential(op=shared if part == "tied" else SPECS[part](), act=nn.Tanh())
            names = ["l1", "l10", "l2"]
            pairs = zip(names, part, strict=False)
            return nn.Sequential(**{n: spec(p, f"{path}.{n}".lstrip(".")) for n, p in pairs})

        self.block, tied = uf.build(spec(tree, ""), engine=self.engine), None
        for path, (sort, _) in self.layers.items():
            self.layers[path] = sort, (sort == "tied" and tied) or self.read(path)
            tied = self.layers[path][1] if sort == "tied" else tied
        self.begin()

    def begin(self):
        optimizer = uf.optim.SGD(RATE, momentum=MOMENTUM, weight_decay=DECAY)
        self.trainer = uf.Trainer(self.block, loss="mse", optimizer=optimizer)

    def read(self, path):
        named = ((p.path.rpartition(".")[2], p) for p in self.block[f"{path}.op"].parameters())
        return {name: Cell(p.numpy(), name) for name, p in named}

    def cells(self):
        layers = self.layers.items()
        return {f"{p}.op.{name}": c for p, (_, cells) in layers for name, c in cells.items()}

    @rule(free=st.booleans(), choice=CHOICES, by_name=st.booleans())
    def choose(self, free, choice, by_name):
        cells = self.cells()
        parts = list(cells)[choice % len(cells)].split(".")
        prefix = ".".join(parts[: 1 + choice % len(parts)])
        (self.block.unfreeze if free else self.block.freeze)(
            f"*.{parts[-1]}" if by_name else prefix
        )
        for path, cell in cells.items():
            if path.endswith(f".{parts[-1]}") if by_name else f"{path}.".startswith(f"{prefix}."):
                layer = path.rpartition(".")[0]
                together = [cell] if cell.learnable else [cells[f"{layer}.{s}"] for s in STATISTICS]
                for each in together:
                    each.free[...] = free

    @rule(choice=CHOICES, row=st.integers(0, WIDTH - 1), side=st.sampled_from(["out", "in"]))
    def freeze_a_row(self, choice, row, side):
        path = list(self.layers)[choice % len(self.layers)]
        sort, cells = self.layers[path]
        linear = sort in ("linear", "tied")
        axis = int(linear and side == "in")
        if cells["weight"].rows()[0] not in (None, axis):
            with pytest.raises(uf.SelectionError, match="cannot also have rows"):
                self.block.freeze(f"{path}.op", rows=[row], axis=side)
            return
        self.block.freeze(f"{path}.op", rows=[row], axis=side)
        for cell in cells.values():
            if cell.free.ndim > axis:
                np.moveaxis(cell.free, axis, 0)[row] = False
        if sort == "batch":
            cells["num_batches_tracked"].free[...] = cells["running_mean"].free.any()
        if choice % 2 == 0:  # or few runs would step while rows differ
            self.step()

    @rule(choice=CHOICES, frozen=st.booleans())
    def rebuild(self, choice, frozen):
        """Other code copies a linear layer's values into a new one, which has never been seen."""
        if not (paths := [path for path, (sort, _) in self.layers.items() if sort == "linear"]):
            return
        path, new = paths[choice % len(paths)], uf.build(SPECS["linear"](), engine=self.engine)
        if frozen:
            self.block.freeze(f"{path}.op.weight")
            self.layers[path][1]["weight"].free[...] = False
        for name, cell in self.layers[path][1].items():
            new[name].assign(cell.array)
            cell.velocity, cell.axis = 0 * cell.velocity, None
        del vars(new.native)["_unifreeze"]
        self.block[path].native.op = new.native
        self.seen.update("rebuilt" for c in self.layers[path][1].values() if not c.free.all())

    @rule()
    def spend_a_step_in_16_bits(self):
        """Too coarse for the reference, which checks what is fixed and then takes the rest over."""
        cells = self.cells()
        before = values(cast(self.block, "float16"))
        trains = any(cell.learnable and cell.free.any() for cell in cells.values())
        if trains and self.engine != "mxnet":  # which has no 16-bit products on a CPU
            assert np.isfinite(float(self.trainer.step(X, Y)))
        for path, now in values(self.block).items():
            fixed = ~cells[path].free
            assert now.dtype == before[path].dtype and (now[fixed] == before[path][fixed]).all()
        self.seen.update(["narrow"] * (trains and "float16" in str(before)))
        for path, array in values(cast(self.block, "float32")).items():
            cells[path].array, cells[path].axis = array.astype("float64"), None
            cells[path].velocity *= 0
        self.begin()

    @rule(choice=CHOICES, sort=st.sampled_from(list(SPECS)))
    def replace(self, choice, sort):
        path = list(self.layers)[choice % len(self.layers)]
        ties = sum(cells is self.layers[path][1] for _, cells in self.layers.values())
        with pytest.warns(UserWarning, match="tied") if ties > 1 else nullcontext():
            self.block.replace(f"{path}.op", SPECS[sort]())
        self.layers[path] = sort, self.read(path)

    def loss(self, moved=None):
        x = X.astype("float64")
        for sort, cells in self.layers.values():
            if sort in ("linear", "tied"):
                x = x @ cells["weight"].array.T
            elif sort == "layer":
                x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.1)
            else:
                mean, var, count = (cells[name] for name in STATISTICS)
                if (live := mean.free).any() and moved is not None:
                    moved[mean] = mean.array + live * 0.1 * (x.mean(0) - mean.array)
                    moved[var] = var.array + live * 0.1 * (x.var(0, ddof=1) - var.array)
                    moved[count] = count.array + 1
                centre, spread = np.where(live, (x.mean(0), x.var(0)), (mean.array, var.array))
                x = (x - centre) / np.sqrt(spread + 1e-5)
            scale = cells["weight"].array if sort in ("layer", "batch") else 1
            x = np.tanh(x * scale + cells["bias"].array)
        return np.mean((x - Y) ** 2)

    def gradient(self, cell):
        gradient = np.zeros_like(cell.array)
        for index in np.ndindex(gradient.shape):
            kept = cell.array[index]
            for sign in (1, -1):
                cell.array[index] = kept + sign * 1e-6
                gradient[index] += sign * self.loss() / 2e-6
            cell.array[index] = kept
        return gradient

    @rule()
    def step(self):
        cells, moved = self.cells(), {}
        training = {cell for cell in cells.values() if cell.learnable and cell.free.any()}
        if not training:
            with pytest.raises(uf.NothingToTrainError):
                self.trainer.step(X, Y)
            return
        assert float(self.trainer.step(X, Y)) == pytest.approx(self.loss(moved), abs=1e-4)
        for cell in set(cells.values()) - training:
            cell.velocity, cell.axis = 0 * cell.velocity, None
        for cell in training:
            if (axis := cell.rows()[0]) is not None:  # rows along another axis begin anew
                cell.velocity, cell.axis = cell.velocity * (cell.axis in (None, axis)), axis
            cell.velocity = MOMENTUM * cell.velocity + self.gradient(cell) + DECAY * cell.array
            cell.velocity[~cell.free] = 0
            moved[cell] = cell.array - RATE * cell.velocity
        arrays = {cell: self.block[path].numpy() for path, cell in cells.items()}
        for cell, expected in moved.items():
            np.testing.assert_allclose(arrays[cell], expected, atol=1e-4)
            # So that rounding does not pile up.
            cell.array = np.where(cell.free, arrays[cell], cell.array)
        self.seen.add("frozen" if any(not c.free.any() for c in arrays) else "whole")
        self.seen.update(["tied"] * (len(arrays) < len(cells)))
        self.seen.update((cell.learnable, cell.rows()[0]) for cell in moved)

    @invariant()
    def states_agree_and_nothing_else_has_moved(self):
        for path, cell in self.cells().items():
            value = self.block[path]
            assert np.array_equal(value.numpy(), cell.array), path
            assert value.frozen == (not cell.free.any()), path
            assert (value.trainable_axis, value.trainable_rows) == cell.rows(), path


def test_random_runs_follow_the_reference(uf_engine):
    machine = type("Runs", (Runs,), {"engine": uf_engine, "seen": set()})
    options = settings(
        max_examples=30,
        stateful_step_count=16,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # each attempt at shrinking would compile again
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(0)(machine), settings=options)
    assert machine.seen >= {"frozen", "tied", "rebuilt", "narrow", (True, 0), (True, 1), (False, 0)}
