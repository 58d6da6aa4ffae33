"""The problems that every device is given to compute, and their answers from NumPy.

Devices are compared with NumPy and not with each other. With two hosts a vote cannot say which is wrong, and with any
number it cannot find a fault that they all share.
"""

import zlib

import numpy as np

# The largest error allowed, as a share of the gradient's size. Rounding in fp32 comes to about a thousandth of this.
TOLERANCE = 1e-3

_MATRIX_SIZE = 512
_GRADIENT_SUMS = 32


def whole_numbers() -> np.ndarray:
    """Returns two matrices, `[2, 512, 512]`, whose product is exact in bf16 and fp32, summed in any order."""
    # RandomState gives the same numbers in every release of NumPy.
    return np.random.RandomState(0).randint(-15, 16, (2, _MATRIX_SIZE, _MATRIX_SIZE)).astype(np.float32)


def digest(array: np.ndarray) -> str:
    """Returns a checksum of the values as fp32."""
    values = np.asarray(array, "<f4") + np.float32(0)  # Adding zero turns -0.0 into 0.0.
    return f"{zlib.crc32(values.tobytes()):08x}"


def product_digest() -> str:
    """Returns the digest of the right product of `whole_numbers`."""
    a, b = whole_numbers().astype(np.float64)
    return digest(a @ b)


def network() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns a small classifier's inputs, its two weight matrices and its one-hot targets, each `[128, 128]`."""
    random = np.random.RandomState(1)
    inputs, first, second = random.standard_normal((3, 128, 128)).astype(np.float32)
    targets = np.eye(128, dtype=np.float32)[random.permutation(128)]
    return inputs, first / 8, second / 4, targets


def summary(loss: float, gradient: np.ndarray) -> list[float]:
    """Returns the loss, and then 32 sums that together cover every entry of the first matrix's gradient."""
    sums = np.asarray(gradient, np.float64).reshape(_GRADIENT_SUMS, -1).sum(1)
    return [float(loss), *sums.tolist()]


def network_error(device_summary: list[float]) -> float:
    """Returns the largest error in a device's `summary`: relative to the loss, or to the largest of the sums."""
    expected = np.array(_expected_summary())
    scales = np.full_like(expected, np.abs(expected[1:]).max())
    scales[0] = expected[0]
    return float((np.abs(np.array(device_summary) - expected) / scales).max())


def _expected_summary() -> list[float]:
    """Runs the classifier, which has an RMS norm, a tanh and a softmax, forward and backward in fp64."""
    inputs, first, second, targets = (array.astype(np.float64) for array in network())
    normalized = inputs / np.sqrt((inputs**2).mean(1, keepdims=True))
    hidden = np.tanh(normalized @ first)
    exponentials = np.exp(hidden @ second)
    probabilities = exponentials / exponentials.sum(1, keepdims=True)
    loss = -np.log((probabilities * targets).sum(1)).mean()
    logits_gradient = (probabilities - targets) / len(inputs)
    gradient = normalized.T @ (logits_gradient @ second.T * (1 - hidden**2))
    return summary(loss, gradient)
