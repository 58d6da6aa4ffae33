"""Files on a disk, in a bucket or on the Hugging Face Hub. Nothing here imports JAX."""
