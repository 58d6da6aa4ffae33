"""The training step, the loop around it, and the `Trainer` that runs both."""
