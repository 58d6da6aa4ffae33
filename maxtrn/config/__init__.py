"""The schema of settings, and the code that turns recipes and overrides into a checked `Config`.

Nothing in this package imports JAX, so help and config errors appear at once.
"""
