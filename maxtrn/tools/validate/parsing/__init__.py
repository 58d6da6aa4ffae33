"""Reads training logs and profiler traces into numbers. Nothing here starts a process or imports JAX."""
