"""The JAX side of each vendor's kernels: NVIDIA's cuDNN, our own NKI kernels and AWS's library."""
