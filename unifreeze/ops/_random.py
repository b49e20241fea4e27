"""Random numbers that are fresh at each call, also where an engine records a graph."""

from unifreeze.ops._dispatch import A, run


def normal(like: A, /) -> A:
    """Standard normal noise in the shape and float type of `like`, from the trainer's seed."""
    return run("normal", (like,))


def uniform(like: A, /) -> A:
    """Like `normal`, but evenly spread from 0 to below 1."""
    return run("uniform", (like,))
