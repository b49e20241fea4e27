"""Counting the work and the memory of a step, for `unifreeze.bench`."""
