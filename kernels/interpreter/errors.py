"""The error for a broken rule, and the line of the kernel that broke it."""

import os
import sys
from types import FrameType

from maxtrn.errors import InputError

Site = tuple[str, int]  # File and line.

_HERE = os.path.dirname(__file__) + os.sep


class KernelError(InputError):
    """A kernel broke a rule of the chip or of the NKI language."""


class MissingName(KernelError, AttributeError):
    """A name that NKI no longer has. `hasattr` must still be able to ask for it."""


def site() -> Site:
    """The innermost line on the stack that is not the interpreter's."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_HERE):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def located(what: str, problem: str, where: Site | None = None) -> str:
    file, line = where or site()
    return f"{what}: {problem} ({file}:{line})"


def broken(what: str, problem: str, where: Site | None = None) -> KernelError:
    """`what` is the call at fault; `problem` gives the rule and then the fix."""
    return KernelError(located(what, problem, where))
