"""Judges a training run by its log or its profiler traces. Nothing here starts a process or imports JAX."""
