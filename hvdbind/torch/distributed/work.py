"""One of our handles as torch's Work, which fills the outputs that its caller has brought."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import cached_property
from math import prod
from typing import Any, Callable, cast

import torch
from torch import Tensor

from hvdbind.contract.engine import Handle, NotifyingHandle
from hvdbind.contract.framework import Extent, Shape
from hvdbind.torch.adapter import TORCH, Torch
from hvdbind.torch.dynamo import eager_only
from hvdbind.training.rules import overlap_pays

dist: Any = torch.distributed
Store = Callable[[list[Tensor]], object]

POLL_SECONDS = 0.0005
MOST_THREADS = 64

# A future's callbacks may start further ops and wait for them, so the engine's thread runs none.
_completing = ThreadPoolExecutor(MOST_THREADS, "hvdbind future")


class Work(dist.Work):
    def __init__(
        self,
        handle: Handle,
        outputs: Sequence[Tensor],
        store: Store | None,
    ) -> None:
        """`store` takes the op's results, and puts them into the `outputs`."""
        super().__init__()
        self._handle, self._outputs, self._store = handle, list(outputs), store
        self._lock = threading.Lock()
        self._future: Any = None
        self._unfilled: set[Work] = set()

    def stay_in(self, unfilled: set[Work]) -> None:
        """Until somebody waits for it, which is when the outputs are filled."""
        self._unfilled = unfilled
        unfilled.add(self)

    @eager_only
    def wait(self, timeout: timedelta | None = None) -> bool:
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        while deadline and not self._handle.poll():
            if time.monotonic() > deadline:
                raise TimeoutError(f"The operation has not ended in {timeout}, and goes on.")
            time.sleep(POLL_SECONDS)
        try:
            results = self._handle.wait()
            with self._lock, torch.no_grad():
                if self._store:
                    self._store(results)
                    self._store = None
        finally:  # no sooner, or a barrier in another thread would not wait for the outputs
            self._unfilled.discard(self)
        return True

    def is_completed(self) -> bool:
        return self._handle.poll() and self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    @eager_only
    def get_future(self) -> Any:
        if self._future is None:
            cards: Any = list(
                {tensor.device for tensor in self._outputs if tensor.device.type == "cuda"}
            )
            future: Any = torch.futures.Future(devices=cards)
            # DDP crashes on a future that holds an exception, unless it is the result of `then`.
            self._future = future.then(lambda done: done.value())
            if self._handle.poll() or self._is_better_waited_for():
                self._complete(future)
            else:
                handle = cast(NotifyingHandle, self._handle)
                handle.when_done(lambda: _completing.submit(self._complete, future))  # type: ignore[arg-type]
        return self._future

    def _is_better_waited_for(self) -> bool:
        """In a backward pass, on a host with no core to spare for a thread of the engine's."""
        in_backward = torch._C._current_graph_task_id() >= 0
        return in_backward and not overlap_pays(all(tensor.is_cpu for tensor in self._outputs))

    def _complete(self, future: Any) -> None:
        try:
            outputs = self.result()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(outputs)


# torch.distributed's callers bring their own outputs, where the engine returns new tensors.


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
        if (output.numel(), output.dtype) != (result.numel(), result.dtype):
            raise ValueError(
                f"The output is {output.dtype} of shape {list(output.shape)}, but the result is "
                f"{result.dtype} of shape {list(result.shape)}."
            )
        if output.data_ptr() != result.data_ptr():
            output.data.copy_(result.reshape(output.shape))


def fill_parts(outputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """From one result, which has an equal part for each output."""
    fill(outputs, results[0].tensor_split(len(outputs)) if outputs else ())


def check_received(expected: Sequence[int], received: Tensor) -> None:
    if received.tolist() != list(expected):
        raise ValueError(f"The ranks have sent {received.tolist()}, where {expected} was expected.")
