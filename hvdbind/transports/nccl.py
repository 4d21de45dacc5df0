"""NCCL through torch.distributed, for CUDA tensors. The default process group is left alone."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any, Callable, cast

import torch
from torch import Tensor

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import interfaces, is_loopback
from hvdbind.contract.device import Card, StreamOrder
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Framework
from hvdbind.contract.ops import FLOATS, Average, Sum
from hvdbind.contract.transport import Reduction
from hvdbind.control.daemon import endpoint_of, listen
from hvdbind.control.links import split_endpoint
from hvdbind.transports.cuda import CudaStreamOrder, PinnedStaging, on_stream

dist: Any = torch.distributed

NEVER = timedelta(days=365)  # the engine's watchdog applies the stall limits, and names the op
MOST_PADDING = 2  # times the data, to which uneven shares may grow in order to make one call


class Nccl:
    def __init__(self, rank: int, address: str) -> None:
        self._rank, self._address = rank, address
        self._card = cache(self._describe)

    def _describe(self, device: torch.device) -> Card:
        """Before 2.5 torch gives no UUID. NCCL's set-up then finds out whether cards are shared."""
        properties = torch.cuda.get_device_properties(device)
        name = getattr(properties, "uuid", f"{device} of rank {self._rank}")
        return Card(f"{name} {settings.nccl_host()}", _obstacle())

    def staging(self, framework: Framework) -> Framework:
        return cast(Framework, PinnedStaging(framework))

    def stream_order(self, tensors: Sequence[Tensor]) -> CudaStreamOrder:
        return CudaStreamOrder(tensors, self._card)

    def card_count(self) -> int:
        return torch.cuda.device_count()

    def can_reduce(self, how: Reduction) -> bool:
        """NCCL's other reductions differ from ours in NaNs, overflow or rounding."""
        if how.dtype in FLOATS:
            return how.op in (Sum, Average)
        return how.dtype in ("int32", "int64") and how == Reduction(how.dtype, Sum)

    def communicator(self, order: StreamOrder, member: int, members: int) -> NcclCommunicator:
        """Left to itself, NCCL may pick an interface that the peers cannot reach."""
        own = [
            name for name, at in interfaces().items() if at == self._address and not is_loopback(at)
        ]
        if names := settings.interfaces() or own:
            settings.suggest_nccl_interfaces(names)
        return NcclCommunicator(order.tensors[0].device, self._address, member, members)


def _obstacle() -> str:
    if not settings.nccl_allowed():
        return "HVDBIND_NCCL is 0"
    if not (dist.is_available() and dist.is_nccl_available()):
        return "this build of torch has no NCCL"
    return ""


class NcclCommunicator:
    def __init__(self, device: torch.device, address: str, me: int, members: int) -> None:
        self._device, self._address, self._me, self._members = device, address, me, members
        self._serving: dict[str, Any] = {}
        self._group: Any = None

    def listen(self) -> str:
        listener = listen(self._address)
        endpoint = endpoint_of(listener)
        self._serving = {"is_master": True, "master_listen_fd": listener.detach()}
        return endpoint

    def connect(self, address: str) -> None:
        store = dist.TCPStore(
            *split_endpoint(address), timeout=timedelta(seconds=settings.nccl_setup_seconds()),
            wait_for_workers=False, use_libuv=False, **self._serving,
        )  # fmt: skip
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = NEVER
        # Not on the ops' stream, which a first collective that hangs would block.
        with on_stream(self._device, torch.cuda.Stream(self._device)):
            with settings.for_nccl_group():
                self._group = dist.ProcessGroupNCCL(store, self._me, self._members, options)
            count = torch.ones(1, device=self._device)
            _queue(self._group.allreduce, [count])
            if count.item() != self._members:
                raise HorovodInternalError(f"NCCL counted {count.item()} of {self._members} ranks")

    def shut_down(self) -> None:
        self._end("shutdown", "_shutdown", "_abort")

    def abort(self) -> None:
        self._end("abort", "_abort", "_shutdown")

    def _end(self, *methods: str) -> None:
        """By the first of these that this torch has."""
        group, self._group = self._group, None
        if method := next((name for name in methods if hasattr(group, name)), None):
            with torch.cuda.device(self._device):
                getattr(group, method)()

    def allreduce(self, tensors: Sequence[Tensor], how: Reduction, in_place: bool) -> list[Tensor]:
        if len(tensors) == 1:
            fused = _writable(tensors[0], in_place)
        else:
            fused = torch.cat([tensor.reshape(-1) for tensor in tensors])
        before, after = _factors(how)
        if fused.numel():
            _queue(self._group.allreduce, [_scale(fused, before)])
        parts = _scale(fused, after).view(-1).split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape).detach() for part, tensor in zip(parts, tensors)]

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


def _queue(collective: Callable[..., Any], *arguments: Any) -> None:
    """NCCL's `wait` holds up the current stream, and not the host."""
    try:
        collective(*arguments).wait()
    except RuntimeError as error:
        raise HorovodInternalError(f"NCCL has failed: {error}") from None


def _pads_well(rows: Sequence[int]) -> bool:
    return max(rows) * len(rows) <= MOST_PADDING * sum(rows)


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
