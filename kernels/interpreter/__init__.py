"""A strict interpreter for NKI kernels, in NumPy. After `install()`, `import nki` gives it."""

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
