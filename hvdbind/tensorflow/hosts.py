"""The two ops of an exchange between hosts, in eager code, in graphs and under XLA."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdbind.common.compression import compressed
from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow import naming, python_op
from hvdbind.tensorflow.adapter import TENSORFLOW, as_tensorflow_errors
from hvdbind.tensorflow.c_api import Buffer
from hvdbind.tensorflow.gradients import plain
from hvdbind.training.hosts import AVERAGE_CHANGES, HostCheck, HostRule
from hvdbind.training.replicas import checksum

# Hosts of different sizes have different graphs, and so different scopes.
_AVERAGE = AVERAGE_CHANGES._replace(hints={"ignore_name_scope": True})

_numbers = itertools.count()


class HostLink:
    def __init__(self, rule: HostRule, compression: Any) -> None:
        self._identity = [next(_numbers), *rule]
        self._compression = compression

    def agree(self, steps: Tensor, anchors: Mapping[str, Tensor]) -> Tensor:
        """Returns `steps` once the ranks have agreed, for the exchange to wait for."""
        arguments, tensors = (self._identity, list(anchors)), [steps, *anchors.values()]
        if not tf.executing_eagerly():
            tokens = [naming.token("sync_hosts")]
            return python_op.call(_agree_in_graph, *arguments, tensors=tensors, tokens=tokens)[0]
        with as_tensorflow_errors():
            return _agree(tensors, *arguments)

    def average(self, changes: list[Tensor]) -> list[Tensor]:
        return compressed(self._compression, partial(plain, _AVERAGE), changes)


@cache
def _check_of(number: int, *rule: Any) -> HostCheck:
    return HostCheck(HostRule(*rule), TENSORFLOW)


def _agree(values: Sequence[Any], identity: list[Any], names: list[str]) -> int:
    steps, anchors = int(np.asarray(values[0]).item()), values[1:]
    _check_of(*identity).agree(steps, lambda: list(map(checksum, names, anchors)))
    return steps


@python_op.register("hosts.agree", may_block=lambda *_: True)
def _agree_in_graph(inputs: list[Buffer], *arguments: Any) -> list[int]:
    return [_agree([buffer.view() for buffer in inputs], *arguments)]
