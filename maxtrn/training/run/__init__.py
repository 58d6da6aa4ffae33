"""A run's folder, its progress, and whether it may be resumed."""
