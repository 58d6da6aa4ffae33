"""Using a model that has been trained: its logits, its samples and its scores."""
