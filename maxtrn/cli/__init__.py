"""The command line, one file a verb. JAX loads only once a verb needs it."""
