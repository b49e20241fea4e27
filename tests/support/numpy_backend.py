"""A whole third-party backend: a view of models that are nested objects of NumPy arrays."""

import numpy as np

from unifreeze.backend import Backend, Layer, Notes, Value


class Model:
    def __init__(self, **members):
        self.members = members
        self.notes = Notes()


class ArrayValue(Value):
    def __init__(self, array):
        self._array = array

    native = property(lambda self: self._array)
    shape = property(lambda self: self._array.shape)
    dtype = property(lambda self: self._array.dtype.name)

    def read(self):
        return self._array.copy()

    def write(self, array):
        self._array[...] = array

    def apply(self, state):
        pass  # NumPy has no flag to set


class ModelLayer(Layer):
    def __init__(self, model):
        self._model = model

    native = property(lambda self: self._model)
    notes = property(lambda self: self._model.notes)

    def keep(self, notes):
        self._model.notes = notes

    def children(self):
        return {n: ModelLayer(m) for n, m in self._model.members.items() if isinstance(m, Model)}

    def values(self):
        members = self._model.members.items()
        return {n: ArrayValue(m) for n, m in members if isinstance(m, np.ndarray)}


class NumpyBackend(Backend):
    name = "plain"
    protocol = 1

    def view(self, native, forward=None):
        return ModelLayer(native) if isinstance(native, Model) else None


backend = NumpyBackend()
