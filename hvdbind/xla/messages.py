"""A send, a recv or a sendrecv as a custom call. It blocks, and has at most one tensor each way."""

from __future__ import annotations

from functools import partial

from hvdbind.common import job, messages
from hvdbind.common.host_arrays import own_adapter
from hvdbind.common.messages import Route
from hvdbind.common.process_sets import restore_set, store_set
from hvdbind.contract.framework import Spec
from hvdbind.xla import ffi
from hvdbind.xla.ffi import Buffer, Shortcut


def instruction(route: Route) -> str:
    """Takes a route that is checked."""
    return _message(route.kind, route.dest, route.source, route.name, store_set(route.process_set))


@ffi.register("message")
def _message(
    kind: str, dest: int | None, source: int | None, name: str | None, ranks: list[int] | None
) -> ffi.Handler:
    return partial(_run, Route(kind, dest, source, name, restore_set(ranks)))


def _run(route: Route, operands: list[Buffer], results: list[Buffer]) -> Shortcut | None:
    """A message arrives in memory of our own, since it may have another size than XLA expects."""
    framework, route = own_adapter(), route.checked()  # the job may have changed since tracing
    given = operands[0].view() if operands else None
    buffer, *_ = *results, *operands
    like = Spec(buffer.dtype, buffer.shape, "cpu")
    arrival = messages.exchange(framework, route, given, like)
    if results:
        results[0].view()[...] = framework.to_numpy(framework.stage(arrival.tensor))
    # A network library may write after an op has failed, by when XLA has freed its buffer.
    if route.stays_here() or not job.current().engine.in_shared_memory:
        return None
    form_of = partial(job.dispatcher.form_of, framework)
    return Shortcut(
        job.dispatcher,
        None if route.dest is None else form_of(route.sending(), [given]),
        None if route.source is None else form_of(route.receiving(), []),
        route.name or None,
        like.nbytes,
        like.encode().encode(),
        partial(_check_header, route, like),
    )


def _check_header(route: Route, like: Spec, header: str) -> None:
    messages.check_arrival(route, Spec.decode(header), like)
