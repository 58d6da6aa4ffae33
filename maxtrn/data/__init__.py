"""From files to batches: readers, tokenizers, the token cache, packing and the loader."""
