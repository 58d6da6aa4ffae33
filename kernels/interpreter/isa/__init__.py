"""The instructions of `nki.isa`, by kind. Each checks its operands, counts its cost, and computes unless dry."""
