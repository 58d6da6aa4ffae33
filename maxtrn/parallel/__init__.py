"""The device mesh, the rules that shard a model over it, and context and pipeline parallelism."""
