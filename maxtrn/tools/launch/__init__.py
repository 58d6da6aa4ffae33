"""Starting commands on many hosts and watching them. Nothing here imports JAX."""
