"""NCCL, CUDA's streams and pinned memory, all through torch, whose default group is left alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.gpu_neighbours import beside_captures, has_nccl_group
from hvdbind.bootstrap.host import interfaces, is_loopback
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Framework, Shape, Spec
from hvdbind.contract.ops import FLOATS, Average, Reduction, Sum
from hvdbind.control.daemon import endpoint_of, listen
from hvdbind.control.links import split_endpoint

dist: Any = torch.distributed

NEVER = timedelta(days=365)  # the engine's watchdog applies the stall limits, and names the op
MOST_PADDING = 2  # times the data, to which uneven shares may grow in order to make one call
HIGH_PRIORITY = -1
SEVERAL_DEVICES = "one op has tensors on several devices"
BESIDE_A_GROUP = (
    "the program has a NCCL group of its own, with which an async op over NCCL could deadlock. "
    "Ops that block still use NCCL"
)


class Card(NamedTuple):
    """The GPU that holds one rank's tensors of an op."""

    id: str  # equal for ranks that share it
    obstacle: str = ""  # why the tensors cannot go through NCCL


class Mark(NamedTuple):
    """A point in a stream of each card."""

    events: dict[torch.device, Any]

    def is_passed(self) -> bool:
        for device, event in self.events.items():
            with _on_card(device):
                if not event.query():
                    return False
        return True


class StreamOrder:
    """Orders one op's work against its caller's streams, and never makes the host wait.

    With no tensors, as for a receiver, the op is on the caller's current card.
    """

    def __init__(
        self, tensors: Sequence[Tensor], blocking: bool, describe: Callable[[torch.device], Card]
    ) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "A collective cannot be captured in a CUDA graph, as the ranks agree on it on the "
                "host. Call it between the graph's replays."
            )
        # They keep the memory, even if the caller's tensors give it up.
        self.tensors: Sequence[Tensor] = [tensor.detach() for tensor in tensors]
        cards = dict.fromkeys(tensor.device for tensor in tensors if tensor.is_cuda)
        self.devices = list(cards) or [torch.cuda.current_stream().device]
        self.card = describe(self.devices[0])
        self.is_on_one_card = len(self.devices) == 1 and all(tensor.is_cuda for tensor in tensors)
        if not self.is_on_one_card:
            self.card = self.card._replace(obstacle=SEVERAL_DEVICES)
        elif not (blocking or self.card.obstacle) and has_nccl_group():
            self.card = self.card._replace(obstacle=BESIDE_A_GROUP)
        self._latest = self.mark()

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Work inside it follows what the caller had queued when it submitted the op."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # whichever thread gets here
            for device, event in self._latest.events.items():
                stack.enter_context(_on_card(device))
                stream = _own_stream(device)
                stream.wait_event(event)
                _keep_for(stream, device, self.tensors)
                stack.enter_context(torch.cuda.stream(stream))
            yield
            self._latest = self.mark()

    def empty(self, spec: Spec) -> Tensor:
        return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=self.devices[0])

    def mark(self) -> Mark:
        """For use inside `stream`: the end of what has been queued so far, on each card."""
        return Mark({card: torch.cuda.current_stream(card).record_event() for card in self.devices})

    def has_ended(self) -> bool:
        return self._latest.is_passed()

    def hand_back(self, results: Sequence[Tensor]) -> None:
        """Makes the current streams follow that work."""
        for device, event in self._latest.events.items():
            stream = torch.cuda.current_stream(device)
            stream.wait_event(event)
            _keep_for(stream, device, results)


@cache
def _own_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device, priority=HIGH_PRIORITY)


@contextmanager
def _on_card(device: torch.device) -> Iterator[None]:
    """Around all that we ask of CUDA, or a new thread would make a context on card 0."""
    with torch.cuda.device(device):
        torch.cuda.is_current_stream_capturing()  # gives this thread the card's context
        with beside_captures():
            yield


def _keep_for(stream: Any, device: torch.device, tensors: Sequence[Tensor]) -> None:
    """torch reuses freed memory at once, as if only the stream that allocated it had used it."""
    for tensor in tensors:
        if tensor.is_cuda and tensor.device == device:
            tensor.record_stream(stream)


class PinnedStaging:
    """torch's adapter with host memory that a GPU can reach while the host goes on."""

    def __init__(self, adapter: Framework) -> None:
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def stage(self, tensor: Tensor) -> Any:
        if not tensor.is_cuda:
            return self._adapter.stage(tensor)
        # torch would do this on the host, without waiting for the copy.
        plain = tensor.resolve_conj().resolve_neg().contiguous()
        return self.allocate(plain, plain.shape).copy_(plain, non_blocking=True)

    def allocate(self, like: Tensor, shape: Shape) -> Tensor:
        return torch.empty(shape, dtype=like.dtype, device="cpu", pin_memory=True)


class Nccl:
    def __init__(self, rank: int, address: str) -> None:
        self._rank, self._address = rank, address
        self._card = cache(self._describe)

    def _describe(self, device: torch.device) -> Card:
        """Before 2.5 torch gives no UUID. NCCL's set-up then finds out whether cards are shared."""
        properties = torch.cuda.get_device_properties(device)
        name = getattr(properties, "uuid", f"{device} of rank {self._rank}")
        return Card(f"{name} {settings.nccl_host()}", _obstacle())

    def stream_order(self, tensors: Sequence[Tensor], blocking: bool) -> StreamOrder:
        return StreamOrder(tensors, blocking, self._card)

    def card_count(self) -> int:
        return torch.cuda.device_count()

    def can_reduce(self, how: Reduction) -> bool:
        """NCCL's other reductions differ from ours in NaNs, overflow or rounding."""
        if how.dtype in FLOATS:
            return how.op in (Sum, Average)
        return how.dtype in ("int32", "int64") and how == Reduction(how.dtype, Sum)

    def communicator(self, order: StreamOrder, member: int, members: int) -> Communicator:
        """Left to itself, NCCL may pick an interface that the peers cannot reach."""
        own = [
            name for name, at in interfaces().items() if at == self._address and not is_loopback(at)
        ]
        if names := settings.interfaces() or own:
            settings.suggest_nccl_interfaces(names)
        return Communicator(order.devices[0], self._address, member, members)


def _obstacle() -> str:
    if not settings.nccl_allowed():
        return "HVDBIND_NCCL is 0"
    if not (dist.is_available() and dist.is_nccl_available()):
        return "this build of torch has no NCCL"
    return ""


class Communicator:
    """The collectives among one group of GPUs. Each queues its work and returns its results."""

    def __init__(self, device: torch.device, address: str, me: int, members: int) -> None:
        self._device, self._address, self._me, self._members = device, address, me, members
        self._serving: dict[str, Any] = {}
        self._group: Any = None

    def listen(self) -> str:
        """For the first member. Returns the address that all of them pass to `connect`."""
        listener = listen(self._address)
        endpoint = endpoint_of(listener)
        self._serving = {"is_master": True, "master_listen_fd": listener.detach()}
        return endpoint

    def connect(self, address: str) -> None:
        """Blocks until a first collective has worked. It may block for ever."""
        store = dist.TCPStore(
            *split_endpoint(address), timeout=timedelta(seconds=settings.nccl_setup_seconds()),
            wait_for_workers=False, use_libuv=False, **self._serving,
        )  # fmt: skip
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = NEVER
        options.is_high_priority_stream = True  # or its kernels queue up behind the program's
        # Not on the ops' stream, which a first collective that hangs would block.
        with _on_card(self._device), torch.cuda.stream(torch.cuda.Stream(self._device)):
            with settings.for_nccl_group():
                self._group = dist.ProcessGroupNCCL(store, self._me, self._members, options)
            count = torch.ones(1, device=self._device)
            _queue(self._group.allreduce, [count])
            if count.item() != self._members:
                raise HorovodInternalError(f"NCCL counted {count.item()} of {self._members} ranks")

    def shut_down(self) -> None:
        """For one with no work queued. It may wait for the other members."""
        self._end("shutdown", "_shutdown", "_abort")

    def abort(self) -> None:
        """Ends the queued work. Its streams then go on with garbage, and so may the peers'."""
        self._end("abort", "_abort", "_shutdown")

    def _end(self, *methods: str) -> None:
        """By the first of these that this torch has."""
        group, self._group = self._group, None
        if method := next((name for name in methods if hasattr(group, name)), None):
            with _on_card(self._device):
                getattr(group, method)()

    def allreduce(self, tensors: Sequence[Tensor], how: Reduction, in_place: bool) -> list[Tensor]:
        if len(tensors) == 1:
            fused = _writable(tensors[0], in_place)
        else:
            fused = torch.cat([tensor.reshape(-1) for tensor in tensors])
        options = dist.AllreduceOptions()
        if _is_nccls_average(how):  # which spares a pass over the memory
            options.reduceOp, how = dist.ReduceOp.AVG, how._replace(op=Sum, divisor=1)
        before, after = _factors(how)
        if fused.numel():
            _queue(self._group.allreduce, [_scale(fused, before)], options)
        parts = _scale(fused, after).view(-1).split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape).detach() for part, tensor in zip(parts, tensors)]

    def reduce(self, tensor: Tensor, how: Reduction, root_index: int) -> Tensor:
        """Only the root's result means anything."""
        (before, after), total, options = _factors(how), _copy(tensor), dist.ReduceOptions()
        options.rootRank = root_index
        if total.numel():
            _queue(self._group.reduce, [_scale(total, before)], options)
        return _scale(total, after)

    def broadcast(self, tensor: Tensor, root_index: int, in_place: bool) -> Tensor:
        return self._spread(_writable(tensor, in_place), root_index)

    def allgather(self, tensor: Tensor, rows: Sequence[int]) -> Tensor:
        if not _pads_well(rows):
            gathered = tensor.new_empty((sum(rows), *tensor.shape[1:]))
            parts = gathered.split(list(rows))
            parts[self._me].copy_(tensor)
            for member, part in enumerate(parts):
                self._spread(part, member)
            return gathered
        padded = tensor.new_empty((len(rows), max(rows), *tensor.shape[1:]))
        padded[self._me, : len(tensor)].copy_(tensor)
        if padded.numel():
            _queue(self._group._allgather_base, _bytes(padded), _bytes(padded[self._me]))
        if min(rows) == max(rows):
            return padded.flatten(0, 1).detach()
        return torch.cat([share[:count] for share, count in zip(padded, rows)])

    def reducescatter(self, tensor: Tensor, rows: Sequence[int], how: Reduction) -> Tensor:
        """The first members may have one row more than the rest, whose shares are padded."""
        most, row = rows[0], tensor.shape[1:]
        if rows[-1] == most:
            padded = _copy(tensor)
        else:
            padded, longer = tensor.new_zeros((len(rows), most, *row)), rows.count(most)
            for block in (padded[:longer], padded[longer:, :-1]):
                count = block.shape[0] * block.shape[1]
                block.copy_(tensor[:count].reshape(block.shape))
                tensor = tensor[count:]
        before, after = _factors(how)
        share = tensor.new_empty((most, *row))
        if share.numel():
            _queue(
                self._group._reduce_scatter_base, share.view(-1), _scale(padded, before).view(-1)
            )
        return _scale(share[: rows[self._me]], after).detach()

    def alltoall(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        result = tensor.new_empty((sum(received), *tensor.shape[1:]))
        if width := tensor.shape[1:].numel() * tensor.element_size():
            counts = ([count * width for count in rows] for rows in (received, sent))
            source, options = _bytes(_copy(tensor[: sum(sent)])), dist.AllToAllOptions()
            _queue(self._group.alltoall_base, _bytes(result), source, *counts, options)
        return result

    def _spread(self, tensor: Tensor, root_index: int) -> Tensor:
        if tensor.numel():
            options = dist.BroadcastOptions()
            options.rootRank = root_index
            _queue(self._group.broadcast, [_bytes(tensor)], options)
        return tensor


class Alone:
    """A Communicator's collectives for a process set of one rank, which need only its card."""

    @staticmethod
    def can_reduce(how: Reduction) -> bool:
        return how.dtype in FLOATS or how.prescale == how.postscale == 1

    def allreduce(self, tensors: Sequence[Tensor], how: Reduction, in_place: bool) -> list[Tensor]:
        return [_scale(_writable(t, in_place), how.prescale * how.postscale) for t in tensors]

    def reduce(self, tensor: Tensor, how: Reduction, root_index: int) -> Tensor:
        return self.allreduce([tensor], how, False)[0]

    def broadcast(self, tensor: Tensor, root_index: int, in_place: bool) -> Tensor:
        return _writable(tensor, in_place)

    def allgather(self, tensor: Tensor, rows: Sequence[int]) -> Tensor:
        return _copy(tensor)

    def reducescatter(self, tensor: Tensor, rows: Sequence[int], how: Reduction) -> Tensor:
        return self.reduce(tensor, how, 0)

    def alltoall(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        return _copy(tensor[: sum(sent)])


def _queue(collective: Callable[..., Any], *arguments: Any) -> None:
    """NCCL's `wait` holds up the current stream, and not the host."""
    try:
        collective(*arguments).wait()
    except RuntimeError as error:
        raise HorovodInternalError(f"NCCL has failed: {error}") from None


def _pads_well(rows: Sequence[int]) -> bool:
    return max(rows) * len(rows) <= MOST_PADDING * sum(rows)


def _is_nccls_average(how: Reduction) -> bool:
    """NCCL first multiplies by 1 / ranks in the tensor's dtype, where few of those are exact."""
    is_power_of_two = how.divisor & (how.divisor - 1) == 0
    return how.op == Average and how.prescale == 1 and is_power_of_two


def _factors(how: Reduction) -> tuple[float, float]:
    """Before and after the sum. NCCL adds halves as halves, so an average needs headroom."""
    dtype, _, prescale, postscale, divisor = how
    headroom = 1 << (divisor - 1).bit_length() if dtype == "float16" else 1
    return prescale / headroom, postscale * headroom / divisor


def _scale(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.mul_(factor)


def _writable(tensor: Tensor, in_place: bool) -> Tensor:
    """The tensor itself, if NCCL may work in its memory."""
    is_special = tensor.is_conj() or tensor.is_neg() or tensor.is_inference()
    return tensor if in_place and tensor.is_contiguous() and not is_special else _copy(tensor)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape).copy_(tensor)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
