"""The frozen prefix, computed once for each example: the cache, and how batches meet it."""
