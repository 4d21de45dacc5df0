"""Collectives in eager code, which need no TensorFlow op."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import tensorflow as tf

from hvdbind.common import collectives
from hvdbind.common.collectives import Call
from hvdbind.contract.engine import Handle
from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow.adapter import TENSORFLOW, to_tensor
from hvdbind.tensorflow.errors import as_tensorflow_errors


def start(
    call: Call, tensors: Sequence[Tensor], into: Sequence[Tensor] = (), blocking: bool = False
) -> Handle:
    """`into` has the variables to assign the results to. They may share memory, so no op writes."""
    with as_tensorflow_errors():
        request = collectives.prepare(TENSORFLOW, call, tensors)
        return _Results(collectives.submit(request, blocking), into)


class _Results:
    def __init__(self, handle: Handle, variables: Sequence[Tensor]) -> None:
        self._handle = handle
        self._variables = variables
        self._results: list[Tensor] | None = None

    def poll(self) -> bool:
        if done := self._handle.poll():
            with suppress(tf.errors.OpError):  # which `wait` will raise again
                self.wait()
        return done

    def wait(self) -> list[Tensor]:
        if self._results is None:
            with as_tensorflow_errors():
                results = list(map(to_tensor, self._handle.wait()))
            for variable, result in zip(self._variables, results):
                variable.assign(result)
            self._results = list(self._variables) or results
        return self._results
