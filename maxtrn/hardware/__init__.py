"""What each chip can do, and how JAX is started on it."""
