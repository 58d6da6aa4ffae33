"""From tokens to rows of one length, and from rows to batches."""
