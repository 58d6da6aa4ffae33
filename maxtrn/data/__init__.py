"""Turns the user's files into batches.

1. `discovery` finds the files that a setting names, and `sources` makes a `Source` of each. `formats/` reads them.
2. `cache/` tokenises each source once. `chat/` and `labelled` do so for dialogues and for texts with a class.
3. `corpus` runs those steps for a config, and `splitting` holds out the validation data.
4. `batching/` lays tokens out in rows, and `loader` puts the rows in order.
"""
