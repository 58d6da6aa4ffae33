"""The rules of `data.version=1`, by which stored runs of the first release resume with their own rows, split and cuts.

They lose thoughts, tools and masks, and hold out an unfair sample, so no new run uses them. They must never change.
"""
