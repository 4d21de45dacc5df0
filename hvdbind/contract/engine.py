"""The upper seam: named collectives go in, in any order, and handles come out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple, Protocol

from hvdbind.contract.framework import Framework, Spec, Tensor
from hvdbind.contract.ops import Sum

UNREGISTERED = -1  # the id of members that form no process set, which only the native engine takes
RESULT_ROWS = "result rows"  # a hint: the rows that the caller expects of an alltoall


class Place(NamedTuple):
    """Where this process stands in its job."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int = 0
    cross_size: int = 1
    is_homogeneous: bool = True


class Topology(NamedTuple):
    """What `hvdbind.topology()` returns.

    None marks what the launcher leaves unsaid, such as the nodes of an mpirun across hosts.
    """

    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    node_rank: int | None
    node_count: int | None


class Members(NamedTuple):
    """A registered process set."""

    id: int
    ranks: tuple[int, ...]


class Submission(NamedTuple):
    """One validated collective over a group of tensors, often a group of one."""

    framework: Framework
    kind: str
    members: Members
    name: str
    named: bool  # False if the name was made up from a count
    tensors: Sequence[Tensor] = ()  # none on a rank that only receives
    specs: tuple[Spec, ...] = ()
    in_place: bool = False
    op: int = Sum
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0  # or a message's sender
    splits: tuple[int, ...] = ()
    hints: Mapping[str, Any] = {}  # what only some code understands, such as MXNet's priority
    structure: str = ""  # how the tensors are nested, which the ranks must agree on
    flag: bool | None = None  # this rank's own. With one, the op has a FlaggedHandle
    same_shapes: bool = False  # all members of an allgather or a message have this tensor's shape


class Handle(Protocol):
    def poll(self) -> bool: ...

    def wait(self) -> list[Tensor]:
        """One result for each tensor. An alltoall's is followed by the received splits."""


class NotifyingHandle(Handle, Protocol):
    """The native engine's, for a framework whose own scheduler must not be kept waiting."""

    def when_done(self, callback: Callable[[], None]) -> None:
        """Calls back once, from any thread. The callback must not wait for another op."""

    def limit(self, seconds: float) -> None:
        """If the op has not ended by then, its callbacks are called and a wait abandons it."""


class FlaggedHandle(Handle, Protocol):
    def is_flagged(self) -> bool:
        """After `wait`: whether any member's flag was true."""


class Bulletin(Protocol):
    """The native engine's notes, which any rank publishes and all of them read in one order."""

    def publish(self, topic: str, content: Any) -> None:
        """The content must be fit for JSON."""

    def subscribe(self, topic: str, hear: Callable[[Any], None]) -> None:
        """`hear` gets each note from the job's start, one at a time. It must not wait."""

    def wait_for(self, condition: Callable[[], object], title: str, seconds: float) -> None:
        """For one that a note brings about. It is reported like a stall, and raises at a limit."""


class Engine(Protocol):
    name: str
    place: Place
    in_shared_memory: bool  # so that communicating takes a core, and never waits for a network
    host_ranks: tuple[int, ...]  # those on this rank's host. Empty if the engine cannot tell
    secret: str  # that only the job's ranks know. Empty if it has none, as in shared memory

    @property
    def bulletin(self) -> Bulletin: ...

    def start(
        self, submission: Submission, blocking: bool, keep: Callable[[Any], None] | None
    ) -> Handle:
        """`blocking` promises that the caller waits at once. `keep` takes the op's plan, if any."""

    def refuse(self, members: Members, kind: str | None, name: str, reason: str) -> None:
        """Tells the other members that this rank cannot submit an op. No `kind` means unnamed."""

    def join(self, device: int) -> int: ...

    def initial_process_sets(self) -> list[Members]:
        """The global set, then one for each set that the engine was started with."""

    def add_process_set(self, ranks: tuple[int, ...]) -> Members: ...

    def remove_process_set(self, members: Members) -> None: ...

    def start_timeline(self, path: str, mark_cycles: bool) -> None: ...

    def stop_timeline(self) -> None: ...

    def watch_hosts(self, state: Any) -> None:
        """Has its `on_hosts_updated` called, if the engine's own launcher changes the hosts."""

    def feature(self, query: str) -> Any:
        """Answers one of Horovod's queries, such as "mpi_enabled"."""

    def drain(self) -> None:
        """Waits until the results that it has handed out are known to be whole, or raises."""

    def close(self) -> int:
        """Returns how many ranks it saw leave first."""
