"""The functions of `nki.language`. Most allocate their result, and then issue instructions of `nki.isa`."""
