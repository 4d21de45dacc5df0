"""Collectives in eager code, which need no TensorFlow op."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hvdbind.common import collectives
from hvdbind.common.collectives import Call
from hvdbind.common.handles import Collecting
from hvdbind.contract.engine import Handle
from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow.adapter import TENSORFLOW, to_tensor
from hvdbind.tensorflow.errors import as_tensorflow_errors


def start(
    call: Call, tensors: Sequence[Tensor], into: Sequence[Tensor] = (), blocking: bool = False
) -> Handle:
    """`into` has the variables to assign the results to. They may share memory, so no op writes."""
    with as_tensorflow_errors():
        handle = collectives.start(TENSORFLOW, call, tensors, False, blocking)
    return Collecting(handle, partial(_collect, into), as_tensorflow_errors)


def _collect(variables: Sequence[Tensor], arrays: list[Tensor]) -> list[Tensor]:
    results = list(map(to_tensor, arrays))
    for variable, result in zip(variables, results):
        variable.assign(result)
    return list(variables) or results
