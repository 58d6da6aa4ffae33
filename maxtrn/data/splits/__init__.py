"""Keeps training and validation data apart: by a draw, by Megatron's shares, or by the names of files."""
