"""The performance suite: unifreeze against plain engine code. See docs/benchmarking.md."""
