"""A live model as a tree of layers and values, and the one write path to it."""
