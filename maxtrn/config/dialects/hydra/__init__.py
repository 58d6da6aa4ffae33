"""The two tools whose configs are Hydra's: NeMo 1.x, and NxD Training, which descends from it."""
