"""A strict interpreter for NKI kernels, in NumPy. After `install()`, `import nki` gives it.

`docs/interpreter.md` says how to use it, and names the chip's memories and engines. To read the code, start with these:

- `package` builds the `nki` modules from `isa/` (the instructions), `language/` (wrappers round them) and `grids/`.
- `kernel` runs a kernel, with a `core.Core` for each physical core.
- A `tensor.NkiTensor` is a view of a `storage.Storage`. Instructions read and write it through `memory`.
- `report` and `timing/` add up what the run cost.

A dry run executes the same code with no data, to check the rules and count the work at full size.
"""

from maxtrn.kernels.interpreter.chips import target
from maxtrn.kernels.interpreter.errors import KernelError
from maxtrn.kernels.interpreter.kernel import Kernel, measure, profile, simulate_ranks
from maxtrn.kernels.interpreter.package import install, is_installed
from maxtrn.kernels.interpreter.report import Report
from maxtrn.kernels.interpreter.timing.estimate import Estimate

__all__ = [
    "Estimate",
    "Kernel",
    "KernelError",
    "Report",
    "install",
    "is_installed",
    "measure",
    "profile",
    "simulate_ranks",
    "target",
]
