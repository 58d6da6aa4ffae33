"""Kernels for Trainium, in AWS's Neuron Kernel Interface. `docs/interpreter.md` names the chip's memories and engines.

They keep to the Python that NKI 0.6 compiles: no `is`, no keyword-only parameters, no list arguments, and no
tuple as a loop's variable. Loops unroll, and every `if` is decided while tracing.

On chip, axis 0 of a tile lies across the 128 partitions. `top` and `left` are the first row and the first column of a
tile within its whole array.
"""
