"""Immutable models: Linen variables, Equinox modules and plain pytrees."""
