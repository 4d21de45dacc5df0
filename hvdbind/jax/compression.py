"""Compression for JAX."""

import jax.numpy as jnp

from hvdbind.common.compression import NoneCompressor, casting_compressor

FP16Compressor, BF16Compressor = (
    casting_compressor(
        f"{__name__}.{name}", dtype, lambda a: jnp.issubdtype(a.dtype, jnp.floating), jnp.astype
    )
    for name, dtype in [("FP16Compressor", jnp.float16), ("BF16Compressor", jnp.bfloat16)]
)


class Compression:
    """The choices for a `compression` argument, which shrink tensors while they travel.

    `none` sends them as they are. `fp16` and `bf16` send floats in 16 bits, and return them in
    their own dtype. `fp16` overflows above 65504.
    """

    none = NoneCompressor
    fp16 = FP16Compressor
    bf16 = BF16Compressor
