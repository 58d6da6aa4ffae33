"""What runs on the hosts. It is the only part of validation that loads JAX."""
