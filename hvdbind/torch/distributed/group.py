"""What torch asks of a ProcessGroup besides its ops, and how an op gets to the engine.

A group is no process set, since only its members hear of it. Ops match by its name and a count.
torch gives ranks within the group, in any order. The engine's are global, and ascending.
"""

from __future__ import annotations

import itertools
import traceback
from collections import deque
from collections.abc import Iterable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from hvdbind import _native
from hvdbind.bootstrap import settings
from hvdbind.common import job
from hvdbind.common.collectives import Call, Channel, start
from hvdbind.common.extension import parse_version
from hvdbind.common.process_sets import ProcessSet
from hvdbind.common.validation import RefusedArgument
from hvdbind.contract.engine import UNREGISTERED, Members, NotifyingHandle
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Framework
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.distributed import series, store
from hvdbind.torch.distributed.latecomers import Arrival
from hvdbind.torch.distributed.outputs import fill
from hvdbind.torch.distributed.work import Batch, Finish, Origin, Work, c10d, dist, seconds_in

BACKEND = "hvdbind"
DEVICES = ["cpu", "cuda"]
WORKS_KEPT = 64

T = TypeVar("T")
Tensors = Sequence[Tensor]

_DROPS_WORKS = parse_version(torch.__version__) < parse_version("2.7")


class World:
    """What the groups of one job have in common."""

    def __init__(self) -> None:
        self.default_groups = 0  # so far. Each numbers its groups anew.
        self.arrival: Arrival | None = None
        store.replica()  # which must hear all that the other ranks store

    @classmethod
    def current(cls) -> World:
        return job.connected().one(cls)

    def begin_default_group(self) -> None:
        self.default_groups += 1
        if settings.is_elastic() and not self.arrival:
            self.arrival = Arrival()


class Group(dist.ProcessGroup):
    def __init__(self, ranks: Iterable[int], name: str, timeout: timedelta) -> None:
        self._name, self._description = name, ""
        self._batch: Batch | None = None
        # torch may hold only the C++ half of a work, which would wait for ever without ours.
        self._kept: deque[Work] = deque(maxlen=WORKS_KEPT)
        self._lent: list[Work] = []
        self.set_timeout(timeout)
        self.enter_job(ranks)
        super().__init__(self._rank, self._size)

    def enter_job(self, ranks: Iterable[int]) -> None:
        self._job, world = job.connected(), World.current()
        self.ranks = tuple(ranks)
        self._rank, self._size = self.ranks.index(self._job.place.rank), len(self.ranks)
        self._order = sorted(range(self._size), key=self.ranks.__getitem__)
        self._is_ascending = self._order == sorted(self._order)
        self._arrival = world.arrival
        again = f" of init {world.default_groups}" * (world.default_groups > 1)
        self._title = f"group {self._name}{again}"
        names = _native.Names(f"{self._title}, op ", f" in {self._title}")
        self._channel = Channel(Members(UNREGISTERED, tuple(sorted(self.ranks))), names)
        self._numbers = itertools.count()
        self._unfinished: set[Work] = set()

    def is_outdated(self) -> bool:
        return job.running is not self._job

    def is_late(self) -> bool:
        return self._arrival is not None and self._arrival.is_late()

    def _check_job(self) -> None:
        if job.in_order() is not self._job:
            raise RuntimeError(
                "This group is from before the job formed anew. Make it again after hvd.init(), "
                "and in an elastic job within the function that hvd.elastic.run wraps."
            )
        if self.is_late():
            raise RuntimeError(
                "This worker has joined a running job, whose other workers will not make this call "
                "again. Move it into the function that hvd.elastic.run wraps."
            )

    def _require(self, condition: object, message: str) -> None:
        """For a collective's arguments. The peers' op must fail too, and not meet our next one."""
        if not condition:
            error = RefusedArgument(message)
            if not series.running.series:
                next(self._numbers)
                self._channel.refuse(self._channel.names.take(None), error)
            raise error

    def _in_engine_order(self, parts: Sequence[T]) -> list[T]:
        message = f"The list has {len(parts)} entries, and the group {self._size} ranks."
        self._require(len(parts) == self._size, message)
        return [parts[member] for member in self._order]

    def _start(
        self, call: Call, options: Any, inputs: Tensors, outputs: Tensors,
        finish: Finish | None = None, framework: Framework = TORCH, in_place: bool = False,
    ) -> Work:  # fmt: skip
        """For a collective. In place, `inputs` stand for the `outputs`, as views or as copies."""
        self._check_job()
        name, op = None, cast(object, None)
        if not (callback := series.running.series):
            op = next(self._numbers)
        elif callback.job is self._job:
            op = name = f"callback's op {callback.take(self._name)}"
        else:
            raise HorovodInternalError("This callback follows an op from before a reset.")
        call = call._replace(name=name, process_set=cast(ProcessSet, self._channel))
        blocking = not getattr(options, "asyncOp", True)
        handle = cast(NotifyingHandle, start(framework, call, inputs, in_place, blocking))
        given = options.timeout.total_seconds() if options else 0  # negative unless it was set
        handle.limit(given if given > 0 else self._seconds)
        if in_place:
            finish = self._copying_back(outputs)
        work = self._work(handle, outputs, finish, op, inputs)
        if blocking:
            work.wait()
        elif finish:
            work.finish_unasked(self._unfinished)
        return work

    def _copying_back(self, outputs: Tensors) -> Finish | None:
        are_views = all(output.is_contiguous() for output in outputs)
        return None if are_views else partial(fill, outputs)

    def _work(
        self,
        handle: NotifyingHandle,
        outputs: Tensors,
        finish: Finish | None,
        op: object,
        inputs: Tensors = (),
    ) -> Work:
        work = Work(handle, outputs, finish, Origin(op, self._job), inputs)
        if self._batch:
            self._batch.works.append(work)
        if _DROPS_WORKS and not _is_called_from_python():
            self._kept.extend(lent for lent in self._lent if lent.is_claimed)
            self._lent = [work, *(lent for lent in self._lent if not lent.is_claimed)]
        return work

    # torch's own class would ask its backend for the rest, and this one has none below it.

    supports_splitting = supports_coalescing = supports_shrinking = supports_time_estimate = False

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return BACKEND

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = seconds_in(timeout)

    def _get_backend(self, device: torch.device) -> Group:
        return self

    def get_group_store(self) -> Any:
        return c10d._world.pg_map[self][1]

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        """With none while it is being made, torch attaches no recorder, which needs a backend."""
        return list(map(torch.device, DEVICES)) if self in c10d._world.pg_map else []

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = Batch([])

    def _end_coalescing(self, device: torch.device) -> Batch | None:
        batch, self._batch = self._batch, None
        return batch

    # The same under the names that torch's C++ asks for, and that other versions have.
    getRank, getSize, getBackendName, _get_backend_name = rank, size, name, name
    _set_group_name, _set_group_desc, get_backend = setGroupName, setGroupDesc, _get_backend
    group_name, group_desc = property(getGroupName), property(getGroupDesc)


def _is_called_from_python() -> bool:
    """Through one of torch.distributed's functions, whose caller then holds the work."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(None))
    outside = (name for name in modules if not name.startswith(("hvdbind.", "torch._dynamo")))
    return next(outside, None) == "torch.distributed.distributed_c10d"
