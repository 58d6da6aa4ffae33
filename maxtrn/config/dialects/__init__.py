"""Translates the YAML configs of NxD Training, NeMo and Primus into our settings.

Each tool has a table of `Rule`s, which says what becomes of each of its keys, and functions that translate the keys
that act together. `translation.translate` is the entry point, which `config.loading.load_foreign` imports on first use.
"""

import os

SUFFIXES = (".yaml", ".yml")


def is_foreign(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is named as another tool's config is."""
    return os.fspath(path).lower().endswith(SUFFIXES)
