"""Blocking ops as custom ones, for `torch.compile`, `make_fx` and `torch.export`.

The ops run the eager code, checks and gradient rules included, so the two pair with each other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from hvdbind.common import collectives, messages
from hvdbind.common.collectives import Call
from hvdbind.common.messages import Route
from hvdbind.common.process_sets import restore_set, store_set
from hvdbind.contract.ops import (
    ALLGATHER,
    ALLTOALL,
    BARRIER,
    RECV,
    REDUCESCATTER,
    SEND,
    SENDRECV,
    scattered_rows,
)
from hvdbind.torch import autograd, dynamo
from hvdbind.torch.adapter import TORCH


class _Arguments(NamedTuple):
    """A call as plain values. They hold this rank's place, since the compiler caches by them."""

    kind: str
    name: str | None
    ranks: list[int] | None
    op: int | None
    average: bool | None
    prescale: float
    postscale: float
    root_rank: int | None
    exact_gradient: bool
    member: int
    members: int

    def call(self, splits: Tensor | None = None) -> Call:
        return Call(
            self.kind, self.name, restore_set(self.ranks), self.op, self.average,
            self.prescale, self.postscale, self.root_rank, splits, self.exact_gradient,
        )  # fmt: skip


_SCHEMA = (
    "str kind, str? name, int[]? ranks, int? op, bool? average, float prescale, float postscale, "
    "int? root_rank, bool exact_gradient, int member, int members"
)


def is_on() -> bool:
    """Whether the next op is to become a node of a graph."""
    if dynamo.is_compiling():
        return dynamo.IS_SUPPORTED
    if not dynamo.is_making_fx():
        return False
    if not dynamo.IS_SUPPORTED:
        raise RuntimeError(
            f"make_fx and torch.export cannot record a collective in torch {torch.__version__}. "
            "Call it outside the traced function, or use torch.compile."
        )
    return True


def refuse_tracing(what: str) -> None:
    """For an op that a graph cannot hold, and whose result it would take for a constant."""
    if dynamo.is_making_fx() or autograd.is_jit_tracing():
        raise RuntimeError(
            f"torch.jit.trace, make_fx and torch.export cannot record {what}. Call the blocking "
            "form of allreduce, allgather, broadcast, alltoall or reducescatter, or use "
            "torch.compile."
        )


def apply(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    process_set, splits = call.process_set, call.splits
    if call.kind == BARRIER:
        tensors = [torch.empty(0)]  # Inductor takes no op without one
    return _collective(  # type: ignore[no-any-return]
        list(tensors), None if splits is None else torch.as_tensor(splits),
        call.kind, call.name, store_set(process_set), call.op, call.average,
        call.prescale, call.postscale, call.root_rank, call.exact_gradient,
        process_set.rank(), process_set.size(),
    )  # fmt: skip


def overwrite(
    call: Call, tensors: Sequence[Tensor], collective: Callable[..., list[Tensor]] = apply
) -> list[Tensor]:
    """An op in place, as one that returns new tensors and a copy."""
    targets = [tensor.detach() for tensor in tensors]
    for target, result in zip(targets, collective(call, targets)):
        target.copy_(result)
    return list(tensors)


def _run(tensors: list[Tensor], splits: Tensor | None, *arguments: Any) -> list[Tensor]:
    call = _Arguments(*arguments).call(splits)
    if call.kind == BARRIER:
        return [*collectives.run(TORCH, call, []), torch.empty(0)]
    return _contiguous(collectives.run(TORCH, call, tensors))


def _describe(tensors: list[Tensor], splits: Tensor | None, *fields: Any) -> list[Tensor]:
    """Rows that depend on the peers are unknown until the op has run."""
    kind, *_, member, members = fields

    def shape(tensor: Tensor) -> Sequence[Any]:
        if tensor.dim() and kind == REDUCESCATTER:
            return scattered_rows(tensor.shape[0], member, members), *tensor.shape[1:]
        if kind in (ALLGATHER, ALLTOALL):
            return torch.library.get_ctx().new_dynamic_size(), *tensor.shape[1:]
        return tensor.shape

    counts = [torch.empty(members, dtype=torch.int32, device="cpu")] * (kind == ALLTOALL)
    return [tensor.new_empty(shape(tensor)) for tensor in tensors] + counts


def _run_gradient(
    grads: list[Tensor], rows: list[int], received: Tensor | None, *arguments: Any
) -> list[Tensor]:
    counts = None if received is None else received.tolist()
    results = autograd.backward(_Arguments(*arguments).call(), grads, rows, counts)
    return [
        result.clone() if result.storage_offset() else result for result in _contiguous(results)
    ]


def _describe_gradient(grads: list[Tensor], rows: list[int], *_: Any) -> list[Tensor]:
    return [g.new_empty((n, *g.shape[1:]) if g.dim() else ()) for g, n in zip(grads, rows)]


def _contiguous(results: list[Tensor]) -> list[Tensor]:
    """The compiler was promised that layout."""
    return [result.contiguous() for result in results]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, _, *ctx.arguments = inputs
    ctx.rows = autograd.rows_of(tensors)
    ctx.save_for_backward(*output[len(tensors) :])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    received = next(iter(ctx.saved_tensors), None)
    results = _gradient(grads[: len(ctx.rows)], ctx.rows, received, *ctx.arguments)
    needed, *others = ctx.needs_input_grad
    wanted = [grad if is_needed else None for grad, is_needed in zip(results, needed)]
    return wanted, *[None] * len(others)


# Messages. The op gives what has arrived, and whether its sender wants a gradient.


def message(route: Route, tensor: Tensor) -> Tensor:
    is_recording = torch.is_grad_enabled()
    wants_gradient = is_recording and tensor.requires_grad and route.kind != RECV
    own = tensor if route.kind == SENDRECV else tensor.detach()
    return _message(own, None, *_fields_of(route), wants_gradient, is_recording)[0]  # type: ignore[no-any-return]


def _fields_of(route: Route) -> tuple[Any, ...]:
    return route.kind, route.dest, route.source, route.name, store_set(route.process_set)


def _run_message(
    tensor: Tensor, is_awaited: Tensor | None, kind: str, dest: int | None, source: int | None,
    name: str | None, ranks: list[int] | None, wants_gradient: bool, is_recording: bool,
) -> list[Tensor]:  # fmt: skip
    """A gradient is sent only if it `is_awaited`."""
    dest = dest if is_awaited is None or is_awaited else None
    route = Route(kind, dest, source, name, restore_set(ranks)).checked()
    arrived, source_wants = messages.exchange(TORCH, route, tensor, None, wants_gradient)
    if source_wants and is_recording and not wants_gradient:
        if kind == RECV:
            messages.NO_GRADIENT_OF_A_MESSAGE()
        raise NotImplementedError(
            f"The tensor from rank {source} requires a gradient, which a compiled sendrecv passes "
            "back only if its own tensor requires one too. Have both do so, or detach that one."
        )
    result = tensor.new_empty(0) if kind == SEND else arrived.to(tensor.device).contiguous()
    return [result, torch.tensor(source_wants, device="cpu")]


def _describe_message(tensor: Tensor, _: Tensor | None, kind: str, *__: Any) -> list[Tensor]:
    result = tensor.new_empty(0 if kind == SEND else tensor.shape)
    return [result, torch.empty((), dtype=torch.bool, device="cpu")]


def _remember_route(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, _, kind, dest, source, name, ranks, *_ = inputs
    ctx.route = Route(kind, dest, source, name, restore_set(ranks))
    ctx.save_for_backward(output[1])


def _send_back(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    fields = _fields_of(ctx.route.of_derivative().reversed())
    grad, _ = _message(grads[0], *ctx.saved_tensors, *fields, False, False)
    return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def _define(name: str, tensors: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    return dynamo.ordered_op(name, f"({tensors}, {_SCHEMA}) -> Tensor[]", run, fake)


if dynamo.IS_SUPPORTED:
    _collective = _define("collective", "Tensor[] tensors, Tensor? splits", _run, _describe)
    _gradient = _define(
        "gradient",
        "Tensor[] grads, SymInt[] rows, Tensor? received",
        _run_gradient,
        _describe_gradient,
    )
    _collective.register_autograd(_backward, setup_context=_remember)
    _message = dynamo.ordered_op(
        "message",
        "(Tensor tensor, Tensor? is_awaited, str kind, int? dest, int? source, str? name, "
        "int[]? ranks, bool wants_gradient, bool is_recording) -> Tensor[]",
        _run_message,
        _describe_message,
    )
    _message.register_autograd(_send_back, setup_context=_remember_route)
