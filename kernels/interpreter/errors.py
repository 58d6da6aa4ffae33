"""The error for a broken rule, and the line of the kernel that broke it."""

import os
import sys
from types import FrameType

from maxtrn.errors import InputError

Site = tuple[str, int]  # A file and a line in it.

_HERE = os.path.dirname(__file__) + os.sep


class KernelError(InputError):
    """A kernel broke a rule of the chip or of the NKI language.

    The message gives the call, the rule, a fix and the line.
    """


class MissingName(KernelError, AttributeError):
    """A kernel used a name that NKI lacks. It is also an `AttributeError`, so that `hasattr` still works."""


def call_site() -> Site:
    """Return the kernel's current line, which is the innermost one on the stack that is not the interpreter's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_HERE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def with_location(what: str, problem: str, where: Site | None = None) -> str:
    file, line = where or call_site()
    return f"{what}: {problem} ({file}:{line})"


def kernel_error(what: str, problem: str, where: Site | None = None) -> KernelError:
    """Make the error for a broken rule.

    Args:
        what: the call at fault, such as `nisa.dma_copy`. Every parameter named `what` in this package means that.
        problem: the rule, and then the fix.
        where: the line to blame, if it is not the kernel's current one.
    """
    return KernelError(with_location(what, problem, where))
