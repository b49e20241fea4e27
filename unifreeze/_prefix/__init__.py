"""Skipping the frozen prefix: the options, `fast`, a trainer's runners, and the plan."""
