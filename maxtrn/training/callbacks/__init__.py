"""The hooks into the training loop, and the built-in callbacks."""
