"""A pytest plugin for testing code and policies on every engine."""

from unifreeze.testing._fixtures import pytest_addoption, uf_engine

__all__ = ["pytest_addoption", "uf_engine"]
