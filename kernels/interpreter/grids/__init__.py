"""NKI 0.7's grids: tensors that are indexed by tile, or by block of tiles."""
