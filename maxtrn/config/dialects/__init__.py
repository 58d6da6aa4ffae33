"""The YAML configs of NxD Training, NeMo and Primus, as our settings.

A tool is a table of `Rule`s, which gives each of its keys a fate, and functions for the keys that act together.
"""

import os

SUFFIXES = (".yaml", ".yml")


def is_foreign(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is named as another tool's config is."""
    return os.fspath(path).lower().endswith(SUFFIXES)
