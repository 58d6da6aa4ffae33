"""What the benchmarks that run Transformers have in common."""

import sys
from pathlib import Path
from typing import Any


def import_transformers() -> Any:
    """It would take `kernels.py`, which lies beside a benchmark, for the package of that name."""
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).parent.resolve()]
    import transformers

    return transformers
