"""The operations that have hardware-specific forms, and the dispatch among them.

The NKI kernels and their interpreter are in the repository's top-level `kernels/`. A wheel holds them here.
"""

from pathlib import Path

if (_checkout := Path(__file__).parents[2]).joinpath("pyproject.toml").exists():
    __path__.append(str(_checkout / "kernels"))
