"""The instructions of `nki.isa`, by kind.

Each checks its operands, adds its cost to the core, and computes its result unless the run is dry. Their names and
parameters are AWS's, and its reference describes them. In a shape, P is the number of partitions.
"""
