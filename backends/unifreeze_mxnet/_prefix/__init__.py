"""Cutting a model after its frozen prefix."""
