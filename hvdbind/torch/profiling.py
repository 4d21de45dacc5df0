"""Shows the collectives in `torch.profiler`. The core calls this only while that is recording."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.profiler import record_function

from hvdbind.common.collectives import Call
from hvdbind.common.job import dispatcher
from hvdbind.contract.engine import Handle
from hvdbind.contract.framework import Framework, Tensor, summarize
from hvdbind.torch.dynamo import eager_only


class _Profiled:
    """The handle of an async op, whose wait is an event of its own."""

    def __init__(self, handle: Handle, title: str) -> None:
        self._handle, self._title = handle, title
        self._has_ended = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    @eager_only
    def wait(self) -> list[Tensor]:
        with (
            nullcontext()
            if self._has_ended
            else record_function(f"hvdbind::wait for {self._title}")
        ):
            results = self._handle.wait()
        self._has_ended = True
        return results


@eager_only
def _start(
    framework: Framework, call: Call, tensors: Sequence[Tensor],
    in_place: bool, blocking: bool, waits: bool,
) -> Any:  # fmt: skip
    title = _title(framework, call, tensors)
    with record_function(f"hvdbind::{title}"):
        handle = dispatcher.start_unprofiled(framework, call, tensors, in_place, blocking)
        return handle.wait() if waits else _Profiled(handle, title)


def _title(framework: Framework, call: Call, tensors: Sequence[Tensor]) -> str:
    """Unnamed ops go without their numbers, so that the profiler adds up those that are alike."""
    title = f"{call.kind} {_as_text(call.name)}" if call.name else call.kind
    try:
        specs = [framework.describe(tensor, False) for tensor in tensors]
        nbytes = sum(spec.nbytes for spec in specs)
    except (TypeError, ValueError, KeyError, RuntimeError):  # which the op itself will explain
        return title
    return f"{title} ({summarize(specs)}, {nbytes} bytes)" if specs else title


def _as_text(name: object) -> str:
    """torch writes names into its traces without escaping them."""
    return "".join(each if each.isprintable() and each not in '"\\' else "?" for each in str(name))


def follow_the_profiler() -> None:
    dispatcher.on_profiling(vars(torch.autograd.profiler), "_is_profiler_enabled", _start)
