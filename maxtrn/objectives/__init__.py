"""What training minimises. Each objective is a pure function in a file of its own, and `registry.py` lists them."""
