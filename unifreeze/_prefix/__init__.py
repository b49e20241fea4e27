"""Passing the frozen prefix by: the options, `fast`, a trainer's runners, and the plan."""
