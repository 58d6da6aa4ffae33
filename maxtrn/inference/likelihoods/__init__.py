"""How likely a model finds given continuations: the rows that hold them, and the programs that score those."""
