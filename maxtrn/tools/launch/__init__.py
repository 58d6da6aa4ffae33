"""Starts commands on many hosts and supervises them. Nothing here imports JAX."""
