"""Reduces the gradients that an optimizer is given, except those that are reduced already.

A gradient's mark or its graph usually shows which it is. If neither does, the ranks compare what
they hold: reduced gradients are equal on all of them. So are some local ones, which only a history
of the variable can rule out. Where nothing does and the result depends on it, the step fails.
"""

from __future__ import annotations

import enum
import uuid
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdbind.common.collectives import Call
from hvdbind.contract.ops import ALLREDUCE, Average, Sum
from hvdbind.tensorflow import python_op
from hvdbind.tensorflow.adapter import TENSORFLOW, as_tensorflow_errors
from hvdbind.tensorflow.gradients import plain
from hvdbind.tensorflow.origins import Ancestry, History, Origin, history_of, watch_plain_tapes
from hvdbind.tensorflow.place_ops import current_size
from hvdbind.tensorflow.reducer import Reduce, Reducer, reduce_if
from hvdbind.tensorflow.reductions import is_sparse, scaled

_UNCLEAR = (
    "Cannot tell whether these gradients are reduced already, and reducing them twice would change "
    "them. Either let the optimizer reduce gradients that all come from a plain tf.GradientTape, "
    "or let compute_gradients reduce them all and edit them alike on every rank, or give those of "
    "a DistributedGradientTape to an optimizer that is not wrapped."
)
_BITS = 32  # of a checksum
_FLAGS = 4  # that come before them in a report


class _State(enum.Enum):
    REDUCED = enum.auto()
    LOCAL = enum.auto()
    DOUBTED = enum.auto()


class Once:
    """With `doubts_sums`, a gradient of unknown origin may have been summed by hand."""

    def __init__(self, reducer: Reducer, doubts_sums: bool = False) -> None:
        self._reducer = reducer
        self._doubts_all = doubts_sums and reducer.rule.op != Average
        watch_plain_tapes()

    def reduce(self, grads: Sequence[Any], variables: Sequence[Any], reduce: Reduce) -> list[Any]:
        """Passes the local gradients to `reduce`, and leaves the others as they are."""
        return self._choose(grads, variables, reduce, lambda own, _: own)

    def as_local(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """For sums that are reduced later: turns a reduced gradient into this rank's share."""
        return self._choose(grads, variables, lambda own, _: own, self._shares)

    def _shares(self, grads: list[Any], variables: list[Any]) -> list[Any]:
        rule, local = self._reducer.rule, self._reducer.local
        size = current_size(rule.process_set)
        share, unscaled = 1 / size if rule.op == Sum else 1, 1 / local.factor(lambda _: size)
        return [scaled(g, unscaled if v in local else share) for g, v in zip(grads, variables)]

    def _choose(
        self, grads: Sequence[Any], variables: Sequence[Any], if_local: Reduce, if_reduced: Reduce
    ) -> list[Any]:
        if not self._reducer.rule.may_be_shared():
            return if_local(list(grads), list(variables))
        actions: dict[_State, Reduce] = {
            _State.REDUCED: partial(self._reducer.among_members, if_reduced),
            _State.LOCAL: if_local,
            _State.DOUBTED: partial(
                self._reducer.among_members, partial(self._compare, if_local, if_reduced)
            ),
        }
        histories = list(map(history_of, variables))
        for variable, history in zip(variables, histories):
            if history.has_reduced and history.stays_local:
                self._reducer.local.add(variable)
        states, results = self._sort(grads, variables, histories), list(grads)
        for state, action in actions.items():
            if chosen := [index for index, found in enumerate(states) if found is state]:
                taken = action([grads[i] for i in chosen], [variables[i] for i in chosen])
                for index, result in zip(chosen, taken):
                    results[index] = result
        for state, history in zip(states, histories):
            if tf.executing_eagerly():
                history.note_step()
            elif state is _State.LOCAL:
                history.note_local_used()
        return results

    def _sort(
        self, grads: Sequence[Any], variables: Sequence[Any], histories: list[History]
    ) -> list[_State]:
        """Alike on all ranks, even if they differ in which gradients are None."""
        ancestry, doubts = Ancestry(), [self._doubts_all or h.has_reduced for h in histories]
        origins = list(map(ancestry.origin, grads, doubts))
        if any(Origin.LOCAL | Origin.REDUCED in o for o in origins) and self._matters(variables):
            raise ValueError(_UNCLEAR)
        some_are_reduced, eagerly = Origin.REDUCED in origins, tf.executing_eagerly()

        def state(grad: Any, origin: Origin, is_doubted: bool) -> _State:
            if origin is Origin.REDUCED or (grad is None and is_doubted and some_are_reduced):
                return _State.REDUCED
            if not eagerly and (grad is None or Origin.LOCAL in origin):
                return _State.LOCAL
            return _State.DOUBTED if is_doubted or origin & Origin.REDUCED else _State.LOCAL

        return list(map(state, grads, origins, doubts))

    def _matters(self, variables: Sequence[Any]) -> bool:
        """Whether a second reduction would change anything. An average of equal values does not."""
        local = self._reducer.local
        is_scaled = local.factor(lambda _: 2) != 1 and any(v in local for v in variables)
        return is_scaled or self._reducer.rule.op != Average

    def _compare(
        self, if_local: Reduce, if_reduced: Reduce, grads: list[Any], variables: list[Any]
    ) -> list[Any]:
        grads = self._reducer.densified(grads)
        return reduce_if(
            self._are_local(grads, variables),
            partial(if_local, grads, variables),
            partial(if_reduced, grads, variables),
            grads,
        )

    def _are_local(self, grads: list[Any], variables: list[Any]) -> Any:
        rule, matters = self._reducer.rule, self._matters(variables)
        histories = list(map(history_of, variables))
        pairs = zip(grads, variables)
        shared = [g for g, v in pairs if g is not None and v not in self._reducer.local]
        tensors = [
            *(tf.convert_to_tensor(grad.values if is_sparse(grad) else grad) for grad in shared),
            *(grad.indices for grad in shared if is_sparse(grad)),
        ]
        origins = list(map(Ancestry().origin, grads))
        if tf.executing_eagerly():
            local = [h.has_local or o is Origin.LOCAL for h, o in zip(histories, origins)]
            is_edited = any(g is not None and not o for g, o in zip(grads, origins))
            own = _report([tensor.numpy() for tensor in tensors], local, is_edited)
            with as_tensorflow_errors():
                return _decide(rule.add_up(TENSORFLOW, None, own), matters)
        key = uuid.uuid4().hex
        if not any(Origin.REDUCED in origin for origin in origins):  # which no history outweighs
            _histories_of_ops[key] = histories
        report = python_op.call(_report_in_graph, key, tensors=tensors, length=_FLAGS + _BITS)
        totals = plain(Call(ALLREDUCE, "gradients.origin", rule.process_set, Sum), [report])
        return python_op.call(_decide_in_graph, matters, tensors=totals)[0] > 0


def _report(arrays: Sequence[Any], local: Sequence[bool], is_edited: bool) -> list[int]:
    """What a rank knows, as numbers of 0 or 1 that the ranks add up for `_decide`.

    `local` says for each variable whether a plain tape may have given its gradient.
    """
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ravel(array).view(np.uint8).data, checksum)
    is_at_stake = is_edited and (not arrays or any(map(np.any, arrays)))  # zeros stay zeros
    bits = [checksum >> bit & 1 for bit in range(_BITS)]
    return [1, is_at_stake, any(local), not (local and all(local)), *bits]


def _decide(totals: Sequence[float], matters: bool) -> bool:
    """Whether the gradients are local. A bit is alike on all ranks if none or all have it."""
    ranks, at_stake, may_be_local, must_be_reduced, *bits = totals
    differ = any(count % ranks for count in bits)
    if matters and at_stake and ranks > 1 and (must_be_reduced if differ else may_be_local):
        raise ValueError(_UNCLEAR)
    return differ or may_be_local > 0


_histories_of_ops: dict[str, list[History]] = {}  # a graph from another process has none


@python_op.register("gradients.origin.report")
def _report_in_graph(inputs: list[Any], key: str) -> list[int]:
    histories = _histories_of_ops.get(key, [])
    own = _report([buffer.view() for buffer in inputs], [h.has_local for h in histories], True)
    for history in histories:
        history.note_step()
    return own


@python_op.register("gradients.origin.decide")
def _decide_in_graph(inputs: list[Any], matters: bool) -> list[int]:
    return [_decide(inputs[0].view().tolist(), matters)]
