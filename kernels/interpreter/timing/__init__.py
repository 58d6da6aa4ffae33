"""Estimated time: what each instruction costs by AWS's published formulas, and the sum for each engine."""
