"""The schema, and how recipes and overrides become a checked `Config`. Nothing here imports JAX."""
