"""Which vendor packages are installed, and whether `import nki` gives AWS's package or our interpreter."""

import functools
import importlib
import importlib.metadata
import sys

# The packages that decide what a kernel compiles to.
PACKAGES = (
    "jax",
    "jaxlib",
    "jax-neuronx",
    "libneuronxla",
    "neuronx-cc",
    "nki",
    "nki-library",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "jax-rocm7-plugin",
)


def importable(module: str) -> bool:
    """Returns whether `module` can really be imported.

    PyPI's placeholders for AWS's packages install, but raise on import.
    """
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def is_interpreter_installed() -> bool:
    """Returns whether `import nki` gives the interpreter. Asking does not import it."""
    interpreter = sys.modules.get("maxtrn.kernels.interpreter")
    return interpreter is not None and interpreter.is_installed()


def has_aws_nki() -> bool:
    """Returns whether `import nki` gives AWS's package."""
    return not is_interpreter_installed() and importable("nki.isa")


def provide_nki() -> None:
    """Make `import nki` work: it gives AWS's package where that is installed, and otherwise the interpreter."""
    if not has_aws_nki():
        from maxtrn.kernels import interpreter  # Imported late, so that a run that needs no NKI never loads it.

        interpreter.install()


@functools.cache
def versions() -> dict[str, str]:
    """Return the version of each of `PACKAGES` that is installed."""
    found: dict[str, str] = {}
    for name in PACKAGES:
        for package in importlib.metadata.distributions(name=name):
            found.setdefault(name, package.version)
    return found
