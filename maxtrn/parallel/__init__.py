"""The mesh, and the rules that place a model on it."""
