"""The sums that every device is given, and their answers from NumPy.

With two hosts a vote cannot say which is wrong, and with any number it cannot find a fault that all share.
"""

import zlib

import numpy as np

SIZE = 512
# Of the gradient's largest entry. Rounding in fp32 comes to about a thousandth of this.
TOLERANCE = 1e-3


def whole_numbers() -> np.ndarray:
    """`[2, SIZE, SIZE]`, small enough that their product is exact in bf16 and fp32, summed in any order."""
    return np.random.RandomState(0).randint(-15, 16, (2, SIZE, SIZE)).astype(np.float32)  # A frozen stream.


def digest(array: np.ndarray) -> str:
    """Of the values as fp32. Adding zero makes the two zeros one."""
    return f"{zlib.crc32((np.asarray(array, '<f4') + np.float32(0)).tobytes()):08x}"


def product_digest() -> str:
    a, b = whole_numbers().astype(np.float64)
    return digest(a @ b)


def network() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Inputs, two matrices and one-hot targets, each `[128, 128]`, of a small classifier."""
    random = np.random.RandomState(1)
    x, first, second = random.standard_normal((3, 128, 128)).astype(np.float32)
    return x, first / 8, second / 4, np.eye(128, dtype=np.float32)[random.permutation(128)]


def summary(loss: float, gradient: np.ndarray) -> list[float]:
    """The loss, and 32 sums that each entry of the first matrix's gradient has a part in."""
    return [float(loss), *np.asarray(gradient, np.float64).reshape(32, -1).sum(1).tolist()]


def network_answer() -> list[float]:
    """A norm, tanh and softmax, forward and backward, in fp64."""
    x, first, second, targets = (array.astype(np.float64) for array in network())
    x = x / np.sqrt((x**2).mean(1, keepdims=True))
    hidden = np.tanh(x @ first)
    weights = np.exp(hidden @ second)
    chances = weights / weights.sum(1, keepdims=True)
    gradient = x.T @ (((chances - targets) / len(x)) @ second.T * (1 - hidden**2))
    return summary(-np.log((chances * targets).sum(1)).mean(), gradient)


def network_error(found: list[float]) -> float:
    expected = np.array(network_answer())
    scales = np.array([expected[0], *[np.abs(expected[1:]).max()] * 32])
    return float((np.abs(np.array(found) - expected) / scales).max())
