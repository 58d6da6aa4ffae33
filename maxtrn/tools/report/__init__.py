"""Results as data, and as one page that opens offline. Nothing here imports JAX."""
