"""The old home of `verification.compare`. It goes once `tools/check/here.py` imports that."""

from maxtrn.kernels.verification import compare as compare
