"""Starting a collective on either engine, and following one by a handle."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any, Callable, TypeVar, cast

import mxnet as mx
import numpy as np

from hvdbind._native import NAME_TAKEN_SECONDS
from hvdbind.common import collectives, job
from hvdbind.common.basics import engine_name
from hvdbind.common.collectives import Call
from hvdbind.contract.engine import NotifyingHandle, Submission
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLREDUCE, BROADCAST
from hvdbind.mxnet import c_api
from hvdbind.mxnet.adapter import MXNET, MXNet, empty
from hvdbind.mxnet.c_api import Completion

# Keeps an async op's name taken for a moment after its end, as the other frameworks do.
#
# A duplicate then fails on the last rank to submit too, whose first op ends at once. Any wait frees
# all names, since the program may have learned from it that the op has ended.

Key = tuple[int, str, str]  # the process set, the kind of op and the name
F = TypeVar("F", bound=Callable[..., Any])

_taken_until: dict[Key, float] = {}
free_all = _taken_until.clear
c_api.after_each_waitall(free_all)


def take(key: Key) -> None:
    _taken_until[key] = time.monotonic() + NAME_TAKEN_SECONDS


def is_taken(key: Key) -> bool:
    return time.monotonic() < _taken_until.get(key, 0)


def freeing(blocking: F) -> F:
    @functools.wraps(blocking)
    def call(*args: Any, **kwargs: Any) -> Any:
        free_all()
        return blocking(*args, **kwargs)

    return cast(F, call)


# Makes a backward pass through a collective an error, where it would lose a gradient in silence.
#
# A result that is only looked at, such as an averaged loss, is never differentiated and so is fine.

_NO_GRADIENT = (
    "hvdbind: A backward pass has reached the result of a collective, which has no gradient in "
    "MXNet. To treat the result as a constant, as Horovod does, call detach() on it or make the "
    "call under mx.autograd.pause()."
)


class _Refusal(mx.autograd.Function):
    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self._result = result

    def forward(self, source: Tensor) -> Tensor:
        self._shape, self._context, self._dtype = source.shape, source.ctx, source.dtype
        return self._result.detach()

    def backward(self, grad: Tensor) -> Tensor:
        """Gives a failed array, since MXNet would drop the text of an exception."""
        failed = mx.nd.empty(self._shape, self._context, self._dtype)
        c_api.push([], [failed], 0, lambda complete: complete(_NO_GRADIENT), lambda: None)
        return failed


def refuse_gradient(result: Tensor, source: Tensor) -> Tensor:
    """Returns the values of `result`. Reading a gradient that needs to pass through them raises."""
    if not (mx.autograd.is_recording() and np.dtype(source.dtype).kind == "f" and source.size):
        return result
    # MXNet drops what a Function gives straight to a parameter whose `grad_req` is "add".
    return _Refusal(result)(source.reshape(-1))


# Native collectives as ops of MXNet's dependency engine.
#
# The caller goes on at once. MXNet hands us the arrays when earlier ops are done with them, and
# holds later ones back until we complete. A failure stays on the outputs, and is raised when one is
# read.

_Key = tuple[int, str, str]

_changed = threading.Condition()
_newest: dict[_Key, Scheduled] = {}  # the last op under each name, while it is unfinished


def _await_all() -> None:
    with _changed:
        _changed.wait_for(lambda: not _newest)


class Scheduled:
    def __init__(self, submission: Submission) -> None:
        self._originals = submission.tensors
        self._key = submission.members.id, submission.kind, submission.name
        self._started = False
        self._ended = threading.Event()
        self._error: str | None = None
        sources = [_staged(tensor, submission) for tensor in submission.tensors]
        self.shapes_known = submission.kind in (ALLREDUCE, BROADCAST)
        self._outputs = sources if submission.in_place else []
        if self.shapes_known and not submission.in_place:
            self._outputs = [empty(source, source.shape) for source in sources]
        self._submission = submission._replace(framework=MXNet(self._outputs), tensors=sources)
        self._push([] if submission.in_place else sources)
        if self.shapes_known:
            self._outputs = self._placed(self._outputs)

    def _push(self, reads: Sequence[Tensor]) -> None:
        """Ops under one name write one token, so that they keep the program's order."""
        job.current().backlogs.add(_await_all)
        with _changed:
            previous, _newest[self._key] = _newest.get(self._key), self
        self._token: Tensor = previous._token if previous else mx.nd.empty(1, mx.cpu())
        priority = self._submission.hints.get("priority", 0)
        try:
            c_api.push(reads, [*self._outputs, self._token], priority, self._on_ready, self._on_end)
        except mx.MXNetError:
            self._on_end()
            raise

    def _on_ready(self, complete: Completion) -> None:
        def finish() -> None:
            try:
                self._results = handle.wait()
            except BaseException as error:
                self._error = str(error) or repr(error)
            complete(self._error)

        try:
            handle = cast(NotifyingHandle, collectives.submit(self._submission))
        except Exception as error:
            self._error = str(error) or repr(error)
            self._started = not self._submission.named  # `submit` has withdrawn an unnamed op
            raise
        self._started = True
        handle.when_done(finish)

    def _on_end(self) -> None:
        try:
            if not self._started:
                self._error = self._error or "an earlier MXNet op on its arrays has failed"
                collectives.withdraw(self._submission, self._error)
        finally:
            with _changed:
                if _newest.get(self._key) is self:
                    del _newest[self._key]
                _changed.notify_all()
            self._ended.set()

    def _placed(self, results: list[Tensor]) -> list[Tensor]:
        """Each result in its original, or on that one's device."""
        pairs = zip(results, self._originals)
        with mx.autograd.pause():
            if self._submission.in_place:
                return [tensor if r is tensor else r.copyto(tensor) for r, tensor in pairs]
            placed = [r if t.ctx == r.ctx else r.copyto(t.ctx) for r, t in pairs]
        return placed + results[len(placed) :]

    def poll(self) -> bool:
        return self._ended.is_set()

    def outputs(self) -> list[Tensor]:
        """Waits only where the shapes depend on the other ranks."""
        if self.shapes_known:
            return self._outputs
        self._ended.wait()
        if self._error:
            with suppress(mx.MXNetError):
                self._token.wait_to_read()  # or the next waitall() would raise it again
            raise mx.MXNetError(self._error)
        return self._placed(self._results)


def _staged(tensor: Tensor, submission: Submission) -> Tensor:
    """oneDNN may keep a convolution's weights or output in a layout of its own, but no gradient."""
    may_be_blocked = tensor.ndim > 2 and not submission.hints.get("gradients")
    if tensor.ctx.device_type != "gpu" and not (may_be_blocked and tensor.size):
        return tensor
    with mx.autograd.pause():
        return tensor.copyto(empty(tensor, tensor.shape))


# Starting an op, on either engine.

_unfinished: dict[Key, Pending] = {}  # the async ops, by name


class InvalidArgument(mx.MXNetError, ValueError):
    """Horovod's type for MXNet. It is also a ValueError, as in torch."""


def enqueue(call: Call, tensors: Sequence[Tensor], in_place: bool = False) -> list[Tensor]:
    """Returns arrays that MXNet will not let anything read before the op is done."""
    free_all()
    outputs, _ = _start(_prepare(call, tensors, in_place))
    return outputs() if in_place else _refusing_gradients(outputs(), tensors)


def _refusing_gradients(outputs: list[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """An alltoall has one more output, with its counts."""
    if not mx.autograd.is_recording():
        return outputs
    return [*map(refuse_gradient, outputs, inputs), *outputs[len(inputs) :]]


def _prepare(call: Call, tensors: Sequence[Tensor], in_place: bool) -> Submission:
    try:
        return collectives.prepare(MXNET, call, tensors, in_place)
    except ValueError as error:
        raise InvalidArgument(str(error)) from None


def _start(submission: Submission) -> tuple[Callable[[], list[Tensor]], Callable[[], bool]]:
    """Returns a way to get the outputs, and one to ask whether that would wait."""
    tensors = submission.tensors
    if submission.in_place and len(set(map(c_api.storage_of, tensors))) < len(tensors):
        # An op that writes to one storage twice would wait for itself.
        outputs, is_done = _start(submission._replace(in_place=False))
        with mx.autograd.pause():
            written = [result.copyto(tensor) for result, tensor in zip(outputs(), tensors)]
        return lambda: written, is_done
    if engine_name() == "horovod":  # whose ops are in MXNet's engine already
        handle = collectives.submit(submission)
        return handle.wait, handle.poll
    scheduled = Scheduled(submission)
    return scheduled.outputs, scheduled.poll


class Pending:
    """The handle of an async op."""

    _is_done: Callable[[], bool]

    def __init__(self, call: Call, tensors: Sequence[Tensor], in_place: bool) -> None:
        submission = _prepare(call, tensors, in_place)
        key = submission.members.id, submission.kind, submission.name
        if key in _unfinished and (is_taken(key) or not _unfinished[key]._is_done()):
            raise InvalidArgument(
                f"Duplicate name: {call.kind} {submission.name!r} is still in flight. "
                "Synchronize it first, or use another name."
            )
        self._key = key
        self._recorded = tensors if mx.autograd.is_recording() and not in_place else ()
        self._outputs, self._is_done = _start(submission)
        if call.kind in (ALLREDUCE, BROADCAST):
            self._is_done = _watch(self._outputs())
        _unfinished[key] = self
        if submission.named and not in_place:  # reading its array waits for an op in place, unseen
            take(key)

    def poll(self) -> bool:
        if done := self._is_done():
            free_all()
        return done

    def wait(self) -> list[Tensor]:
        try:
            outputs = self._outputs()
            for output in outputs:
                output.wait_to_read()
            with mx.autograd.record() if self._recorded else nullcontext():
                return _refusing_gradients(outputs, self._recorded)
        finally:
            free_all()
            self._is_done = lambda: True
            if _unfinished.get(self._key) is self:
                del _unfinished[self._key]


def _watch(arrays: Sequence[Tensor]) -> Callable[[], bool]:
    """MXNet cannot be asked whether an array is ready, so an op that does nothing waits for it.

    That op counts as a write, so it has run by the time the program can read the array.
    """
    ready = threading.Event()

    def note(complete: c_api.Completion) -> None:
        ready.set()
        complete(None)

    distinct = {c_api.storage_of(array): array for array in arrays}
    c_api.push([], list(distinct.values()), 0, note, ready.set)
    return ready.is_set
