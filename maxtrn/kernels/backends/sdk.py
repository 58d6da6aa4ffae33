"""Which `nki` there is: AWS's own, or the interpreter in its place."""

import functools
import importlib
import importlib.metadata

from maxtrn.kernels import interpreter

PACKAGES: tuple[str, ...] = ("jax", "jaxlib", "jax-neuronx", "libneuronxla", "neuronx-cc", "nki", "nki-library")
PACKAGES += ("jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "jax-rocm7-plugin")


def importable(module: str) -> bool:
    """PyPI's packages of AWS's names install, but raise on import."""
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def has_aws_nki() -> bool:
    return not interpreter.is_installed() and importable("nki.isa")


def provide_nki() -> None:
    """Make `import nki` work: AWS's package where it is installed, and else the interpreter."""
    if not has_aws_nki():
        interpreter.install()


@functools.cache
def versions() -> dict[str, str]:
    """Those of the installed packages that decide what a kernel compiles to."""
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in PACKAGES}
    return {name: package.version for name, package in found.items() if package}
