"""Trains one recipe with many choices of settings, and ranks them in a ledger.

A *point* gives a value to each key that the sweep varies. A *trial* is the recipe at one point. It has one *run*, a
`maxtrn train` process, for each seed.
"""
