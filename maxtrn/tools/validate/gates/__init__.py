"""Judging a training log or a profiler trace. Nothing here starts a process or imports JAX."""
