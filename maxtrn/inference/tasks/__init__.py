"""Benchmarks: files and bundles that are scored as CORE is, and the tasks of lm-evaluation-harness."""
