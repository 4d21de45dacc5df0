"""The Engine interface over Horovod's module for one framework."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.launch import Launch
from hvdbind.contract.engine import UNREGISTERED, Bulletin, Handle, Members, Place, Submission
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.engines.horovod import directed, library


class HorovodEngine:
    name = "horovod"
    in_shared_memory = False
    host_ranks: tuple[int, ...] = ()

    def __init__(
        self, framework: str, launch: Launch, comm: Any, sets: Sequence[Any], dynamic: bool
    ) -> None:
        self._framework = framework
        self.secret = settings.secret()  # Horovod gives its ranks none
        self._horovod = horovod = library.load(framework)
        self._calls = importlib.import_module(f"{__package__}.{framework}").Calls(horovod)
        initial = [horovod.ProcessSet(ranks_or_comm) for ranks_or_comm in sets]
        horovod.init(comm, "dynamic" if dynamic else initial)
        if not (comm or settings.is_elastic()) and launch.size not in (None, horovod.size()):
            raise HorovodInternalError(
                f"{launch.launcher} started {launch.size} ranks, but Horovod found "
                f"{horovod.size()}. Use the launcher of the MPI that Horovod was built with."
            )
        self._sets = {s.process_set_id: s for s in (horovod.global_process_set, *initial)}
        basics = horovod.mpi_ops._basics  # the one place where MXNet's module has all of these
        self.place = Place(*(getattr(basics, field)() for field in Place._fields))

    @property
    def bulletin(self) -> Bulletin:
        raise HorovodInternalError("torch.distributed needs the native engine. Use hvdrun.")

    def start(self, submission: Submission, blocking: bool, keep: object) -> Handle:
        """Horovod has a cache of its own, so each op is passed on whole, and there is no plan."""
        if submission.framework.name != self._framework:
            raise ValueError(
                f"This job runs on Horovod's {self._framework} extension, which cannot take "
                f"{submission.framework.name} tensors. To mix frameworks, start it with hvdrun."
            )
        if submission.members.id == UNREGISTERED:
            raise NotImplementedError(
                f"On the Horovod engine a {submission.kind} needs a process set of just its two "
                f"ranks, {list(submission.members.ranks)}. The native engine does not: use hvdrun."
            )
        submit = partial(self._calls.submit, process_set=self._sets[submission.members.id])
        if submission.kind in directed.KINDS:
            return directed.start(submission, self.place.rank, submit)
        handle: Handle = submit(submission)
        return handle

    def refuse(self, members: Members, kind: str | None, name: str, reason: str) -> None:
        """Horovod cannot pass this on. The name stays unused, so its stall warning gives it."""

    def join(self, device: int) -> int:
        return int(self._calls.join(device))

    def initial_process_sets(self) -> list[Members]:
        return [Members(number, tuple(s.ranks)) for number, s in self._sets.items()]

    def add_process_set(self, ranks: tuple[int, ...]) -> Members:
        added = self._horovod.add_process_set(ranks)
        self._sets[added.process_set_id] = added
        return Members(added.process_set_id, ranks)

    def remove_process_set(self, members: Members) -> None:
        self._horovod.remove_process_set(self._sets[members.id])
        del self._sets[members.id]

    def start_timeline(self, path: str, mark_cycles: bool) -> None:
        self._horovod.mpi_ops._basics.start_timeline(path, mark_cycles)

    def stop_timeline(self) -> None:
        self._horovod.mpi_ops._basics.stop_timeline()

    def watch_hosts(self, state: Any) -> None:
        if settings.is_elastic():
            notifications = library.load_part("common.elastic").notification_manager
            notifications.init()
            notifications.register_listener(state)

    def feature(self, query: str) -> Any:
        return getattr(self._horovod, query)()

    def drain(self) -> None:
        """Horovod does not tell what it has queued on a GPU."""

    def close(self) -> int:
        self._horovod.shutdown()
        return 0
