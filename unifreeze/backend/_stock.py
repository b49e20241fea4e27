"""The earlier name of `TransformersModel`."""

from unifreeze.backend._backend import TransformersModel

Stock = TransformersModel
