"""A pytest plugin for testing code and policies on every engine."""

from unifreeze.testing._fixtures import pytest_addoption, pytest_configure, uf_engine

__all__ = ["pytest_addoption", "pytest_configure", "uf_engine"]
