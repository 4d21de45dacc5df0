"""Compression for NumPy, which has no bfloat16 of its own."""

import numpy as np

from hvdbind.common.compression import NoneCompressor, casting_compressor


class Compression:
    """The choices for a `compression` argument."""

    none = NoneCompressor
    fp16 = casting_compressor(
        "FP16Compressor", np.float16, lambda a: a.dtype.kind == "f", np.asarray
    )
