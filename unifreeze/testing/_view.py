"""The view part of the conformance suite."""

import copy

import numpy as np

import unifreeze as uf
from unifreeze.backend import snapshot
from unifreeze.testing._fixtures import Suite, arrays_of, changed


class ViewConformance(Suite):
    """Tests of a backend's view. Derive a `Test...` class that sets `engine` and `make_model`."""

    def make_model(self) -> object:
        """A new native model with at least two learnable values, all trainable."""
        raise NotImplementedError("Define make_model(self), which returns a new native model.")

    def _block(self, was_loaded: bool = False) -> uf.Block:
        return uf.wrap(self.make_model(), was_loaded=was_loaded)

    def test_every_path_leads_to_its_value(self) -> None:
        block = self._block()
        assert block.engine == self.engine
        assert len(block.get_trainable()) >= 2 and all(block.get_trainable().values())
        for value in block.parameters():
            assert all(block[path] == value for path in (value.path, *value.aliases))
            assert (value.numpy().shape, value.numpy().dtype) == (value.shape, value.dtype)

    def test_reading_gives_a_copy(self) -> None:
        for value in self._block().parameters():
            before = value.numpy().tobytes()
            array = value.numpy()
            array[...] = np.logical_not(array)
            assert value.numpy().tobytes() == before, value.path

    def test_writing_copies_into_that_value_alone_and_keeps_its_ties(self) -> None:
        block = self._block().freeze()
        for path in block.get_trainable():
            value = block[path]
            aliases = value.aliases
            before = arrays_of(block)
            array = (before[path] + 1).astype(value.dtype)
            expected = array.tobytes()
            value.assign(array)
            array *= 0
            assert changed(block, before) == {path}
            assert value.aliases == aliases and value.frozen
            assert all(block[alias].numpy().tobytes() == expected for alias in (path, *aliases))

    def test_a_freeze_reaches_the_engines_flag_and_changes_no_array(self) -> None:
        block = self._block()
        before = arrays_of(block)
        for path in block.get_trainable():
            block.unfreeze().freeze(path)
            assert [name for name, on in block.get_trainable().items() if not on] == [path]
            assert all(item.value.flag in (None, item.state.free) for item in snapshot(block)[1])
        assert not changed(block, before)

    def test_loaded_values_start_frozen_and_only_learnable_ones_ever_train(self) -> None:
        block = self._block(was_loaded=True)
        assert block.was_loaded and all(value.frozen for value in block.parameters())
        for value in block.unfreeze().parameters():
            assert value.trainable == (value.role not in ("statistic", "buffer")), value.path

    def test_views_share_state_and_models_do_not(self) -> None:
        block, other = self._block(), self._block()
        for name, child in block.children().items():
            child.freeze()
            assert all(value.frozen for value in block[name].parameters())
        block.freeze()
        assert all(other.get_trainable().values())

    def test_a_copy_takes_the_state_along_and_is_independent(self) -> None:
        block = self._block(was_loaded=True)
        first = next(iter(block.get_trainable()))
        flags = block.unfreeze(first).get_trainable()
        before = arrays_of(block)
        twin = copy.deepcopy(block)
        assert [p.reason for p in twin.parameters()] == [p.reason for p in block.parameters()]
        twin.unfreeze()[first].assign(before[first] + 1)
        assert block.get_trainable() == flags and not changed(block, before)

    def test_rows_and_temporary_policies_leave_the_state_that_was_set(self) -> None:
        block = self._block().freeze()
        for path in block.get_trainable():
            if (block[path].shape or (0,))[0] > 1:
                assert block[path].unfreeze(rows=[1], axis=0).trainable_rows == [1]
        flags = block.get_trainable()
        with block.temporarily(uf.Policy().freeze()):
            assert not any(block.get_trainable().values())
        assert block.get_trainable() == flags
