"""Selectors, rules, policies and schedules: plain values that are bound to no model."""
