"""torch.distributed's callers bring their own outputs, where the engine returns new tensors.

torch asks only that the ranks' tensors have as many elements, so they travel flat.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from hvdbind.common.validation import RefusedArgument
from hvdbind.contract.framework import Extent, Shape
from hvdbind.torch.adapter import TORCH, Torch


def flat(tensor: Tensor) -> Tensor:
    """A view that autograd does not see, or a copy where there can be none."""
    return tensor.data.reshape(-1)


def as_cargo(tensor: Tensor) -> Tensor:
    """Flat, for an op that only moves it. The engine knows no floats of 8 bits."""
    return flat(tensor).view(torch.uint8) if _is_float8(tensor) else flat(tensor)


def _is_float8(tensor: Tensor) -> bool:
    return tensor.element_size() == 1 and tensor.is_floating_point()


class Into(Torch):
    """An adapter for one op, whose results go straight into the outputs where those fit."""

    __hash__ = None  # type: ignore[assignment]  # so that no cache keeps a plan that holds it
    reader = None  # which would allocate by itself

    def __init__(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        """An output that overlaps one of `inputs` would overwrite what has yet to be sent."""
        self._outputs, self._inputs = iter(outputs), inputs

    def allocate(self, like: Tensor, shape: Shape) -> Tensor:
        output = next(self._outputs)
        fits = output.dtype == like.dtype and output.numel() == prod(shape)
        if fits and output.is_cpu and output.is_contiguous() and not self._is_read(output):
            return output.data.view(shape)
        return TORCH.allocate(like, shape)

    def _is_read(self, output: Tensor) -> bool:
        start, end = TORCH.extent(output)
        return any(start < read.end and read.start < end for read in self._input_extents)

    @cached_property
    def _input_extents(self) -> list[Extent]:
        return list(map(TORCH.extent, self._inputs))


def is_part(tensor: Tensor, whole: Tensor, index: int) -> bool:
    """Whether an allgather into `whole` would put member `index`'s tensor where it is already."""
    return tensor.is_contiguous() and tensor.data_ptr() == whole.data_ptr() + index * tensor.nbytes


def fill(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Like torch's own backends, it writes unseen by autograd."""
    for output, result in zip(outputs, results):
        if _is_float8(output) and result.dtype == torch.uint8:
            result = result.view(output.dtype)
        if (output.numel(), output.dtype) != (result.numel(), result.dtype):
            raise RefusedArgument(
                f"The output is {output.dtype} of shape {list(output.shape)}, but the result has "
                f"{result.numel()} elements of {result.dtype}."
            )
        if output.data_ptr() != result.data_ptr():
            # The mode is per thread, and this may not be the thread that made the tensor.
            with torch.inference_mode(output.is_inference()):
                output.data.copy_(result.reshape(output.shape))


def fill_parts(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """From one result, which has an equal part for each output."""
    fill(outputs, results[0].tensor_split(len(outputs)) if outputs else ())


def check_received(expected: Sequence[int], received: Tensor) -> None:
    if received.tolist() != list(expected):
        raise RefusedArgument(
            f"The ranks have sent {received.tolist()}, where {list(expected)} was expected."
        )
