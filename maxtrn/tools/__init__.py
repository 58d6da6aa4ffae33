"""The commands that work on runs and clusters from outside. Training imports none of them."""
