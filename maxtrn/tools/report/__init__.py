"""Holds results as data, and renders them as one HTML page that opens offline. Nothing here imports JAX."""
