"""Skips known frozen work while the model's own code runs, by means of lazy tensors.

`_runner` calls the model under a `_trace_mode`. The `_tracer` records frozen operations as a
`_graph`, and gives a `_lazy_tensor` for each result. When its elements are needed, `_lookup` asks
the cache by the `_keys`, and the `_executor` computes the examples that miss.
"""
