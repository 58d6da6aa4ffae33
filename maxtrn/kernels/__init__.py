"""The operations that have hardware-specific implementations (back ends), and the dispatch that chooses among them.

The NKI kernels and their interpreter are in the repository's top-level `kernels/` folder. A wheel holds them in this
package, and in a checkout that folder is added to this package's path.
"""

from pathlib import Path

_checkout = Path(__file__).parents[2]
if (_checkout / "pyproject.toml").exists():
    __path__.append(str(_checkout / "kernels"))
