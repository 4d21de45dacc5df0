"""Gradient compression for MXNet."""

import numpy as np

from hvdbind.common.compression import Compressor, NoneCompressor, casting_compressor

__all__ = ["Compression", "Compressor", "FP16Compressor", "NoneCompressor"]

FP16Compressor = casting_compressor(
    f"{__name__}.FP16Compressor",
    np.float16,
    lambda array: np.dtype(array.dtype).kind == "f",
    lambda array, dtype: array.astype(dtype, copy=False),
)


class Compression:
    """The choices for a `compression` argument, which shrink tensors while they travel.

    `none` sends them as they are. `fp16` sends floats as float16, which overflows above 65504, and
    returns them in their own dtype.
    """

    none = NoneCompressor
    fp16 = FP16Compressor
