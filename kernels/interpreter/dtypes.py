"""NKI's element types, which are strings, and the chip's conversions between them."""

import ml_dtypes
import numpy as np
from maxtrn.kernels.interpreter.errors import kernel_error

INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")
FP8 = ("float8_e4m3", "float8_e5m2", "float8_e4m3fn")
FLOATS = ("float32", "tfloat32", "bfloat16", "float16", *FP8)
PACKED = ("float8_e5m2_x4", "float8_e4m3fn_x4", "float4_e2m1fn_x4")  # Four values each, held here as their bits.
MX = (*PACKED, "float8_e8m0fnu")

NUMPY: dict[str, np.dtype] = {
    **{name: np.dtype(name) for name in (*INTEGERS, "float32", "float16", "bool")},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in ("bfloat16", *FP8, "float8_e8m0fnu")},
    **{name: np.dtype("uint16" if name.startswith("float4") else "uint32") for name in PACKED},
    "tfloat32": np.dtype("float32"),
}
ITEMSIZE = {name: dtype.itemsize for name, dtype in NUMPY.items()}


def check_dtype(dtype: object, what: str) -> str:
    """Return `dtype` if it is one of NKI's types, and else raise an error."""
    if isinstance(dtype, str) and dtype in NUMPY:
        return dtype
    if isinstance(dtype, str) and dtype == "int64":
        raise kernel_error(
            what, "NKI has int64 only for scalars, and the interpreter does not implement those. Use int32."
        )
    raise kernel_error(
        what, f"{dtype!r} is not an NKI type. Use one from nki.language, such as nl.float32 or nl.int32."
    )


def fp32(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32, copy=False)


def convert(values: np.ndarray, dtype: str) -> np.ndarray:
    """Convert as the engines do: the same type keeps its bits, and any other goes through fp32 to the nearest even."""
    wanted = NUMPY[dtype]
    if dtype == "tfloat32":
        # It keeps 10 of the 23 bits of the mantissa. Adding the lowest kept bit sends a tie to the even side.
        bits = np.array(values, np.float32).view(np.uint32)
        rounded = ((bits + 0xFFF + ((bits >> 13) & 1)) & 0xFFFFE000).view(np.float32)
        return np.where(np.isnan(values), np.float32("nan"), rounded)
    if values.dtype == wanted:
        return values
    if dtype in INTEGERS:
        limits = np.iinfo(wanted)
        return np.rint(np.nan_to_num(fp32(values)), dtype=np.float64).clip(limits.min, limits.max).astype(wanted)
    return fp32(values).astype(wanted, copy=False)
