"""Changing a model: what is frozen, which layers it has, and its adapters."""
