"""The compiled core, whose source is in csrc/.

A set of ranks is an int with a bit for each. Memory is passed as an address, which the caller keeps
alive. The protocols here describe records: they exist only for the type checker.
"""

from collections.abc import Sequence
from typing import Any, Callable, Protocol

from hvdbind.contract.engine import FlaggedHandle

FAN_OUT: int  # the most hosts directly below one in the tree of relays
KINDS: tuple[str, ...]  # of ops, by the numbers that the core gives them
MOST_RANKS_ON_A_HOST: int
NAME_TAKEN_SECONDS: float  # after an async op's submission, unless the program sees an op end

def running_seconds() -> float:
    """A clock that stands still while this process is stopped. Read it several times a second."""

def arena_bytes(size: int, /) -> int: ...
def memory_file() -> int:
    """A new file that belongs to no file system."""

def view(address: int, nbytes: int, /) -> memoryview: ...
def array_address(array: Any, /) -> int:
    """That of a NumPy array's first element."""

def prefer_huge_pages(address: int, nbytes: int, /) -> None: ...
def fingerprint(address: int, nbytes: int, /) -> int:
    """A checksum that changes when the bytes are edited."""

def fold(
    target: int, inputs: Sequence[int], nbytes: int, how: tuple[str, int, float, float, int], /
) -> None:
    """Runs the kernel for a Reduction."""

def xla_handler(
    run: Callable[[bytes, list[Any], list[Any]], tuple[Any, ...] | None],
    status_of: Callable[[BaseException], tuple[int, bytes]],
    buffer_type: type[tuple[Any, ...]],
    dtypes: dict[int, str],
    /,
) -> int:
    """The address of a handler for XLA, which passes each instruction and its buffers to `run`.

    If that returns an ffi.Shortcut, later calls of the same form take it instead.
    """

def register_xla_handler(api_address: int, name: bytes, platform: bytes, /) -> bool: ...

class Label(Protocol):
    """An op, as messages name it."""

    kind: str
    is_named: bool
    name: str

class Fault(Protocol):
    """Why something has failed. csrc/control/records.h says which fields each cause has."""

    cause: str
    rank: int
    ranks: int
    text: str
    title: str
    parts: list[Fault]

class Share(Protocol):
    """What a member has told the others of its tensors."""

    rows: list[int]
    header: str
    card: str

class Record(Protocol):
    """The start or the end of an op, a wait or a transfer."""

    activity: str
    ends: bool
    time: float  # on the monotonic clock
    thread: int
    number: int  # one that tells an op apart, or how many ops a transfer has
    label: Label
    holds_up_a_framework: bool
    fault: Fault | None

class Unmatched(Protocol):
    """An op of this rank's that other members have yet to request."""

    label: Label
    arrival: int  # which is the same on all ranks, and for no other op
    present: int
    missing: int
    seconds: float  # for which it is known to have waited

class SlowTransfer(Protocol):
    serial: tuple[int, int]
    ranks: list[int]
    labels: list[Label]
    slow_rank: int

class Survey(Protocol):
    """What this rank waits for, as of a moment ago."""

    unmatched: list[Unmatched]
    transfer: SlowTransfer | None
    full_rank: int | None  # which keeps this rank from posting, by not reading
    full_relay: str  # likewise, by its host
    call_sites: dict[str, int]  # with the ranks that have waited long at each
    silent_relays: dict[str, int]  # by host, with the ranks that depend on each
    cut_off: list[Label]  # some of this rank's ops, if a relay is silent

class Waiter(Protocol):
    thread: int
    op: int
    label: Label

class Departures(Protocol):
    lost: int  # the ranks that have gone without shutting down
    before_ours: int  # how many had left when this rank began to
    ours_was_last: bool
    has_left: bool

class RelayState(Protocol):
    has_ended: bool
    has_met_all: bool
    complaints: list[Fault]  # for which it has ended connections

class RankLost(Exception):
    """For a Carrier to raise when a transfer cannot go on. Its `recover` is called next."""

class Arena:
    """One rank's place in a host's shared memory. It takes over `fd`."""

    def __new__(
        cls, fd: int, rank: int, size: int, crowded: bool, spin_seconds: float, /
    ) -> Arena: ...
    def leave(self) -> None: ...

class Engine:
    """This rank's ops in flight, and its part in matching and moving them. Any thread may call it.

    `wording` is a wording.Wording. `network` is a network.Network, or None on one host.
    """

    def __new__(
        cls, rank: int, size: int, wording: Any, arena: Arena | None, network: Any, /
    ) -> Engine: ...
    def run(self) -> None:
        """Makes progress while nobody waits, without the GIL, until this rank has left the job."""

    def await_callbacks(self) -> list[Callable[[], None]]:
        """Those of ops that have ended. It returns none only once this rank has left."""

    def sweep(self) -> list[Callable[[], None]]:
        """Frees ops whose handles were dropped. Returns the callbacks of those that are overdue."""

    def publish(self, note: str, /) -> None:
        """Sends a note to all ranks, which all read theirs in one order."""

    def await_notes(self, timeout: float, /) -> list[str]: ...
    def expect_notes(self, begins: bool, /) -> None:
        """In between, notes are read at once, where an idle rank would leave them for a moment."""

    def survey(self) -> Survey: ...
    def waiters(self) -> list[Waiter]: ...
    def declare_waiting(self, site: str, title: str, op: int, /) -> None:
        """Tells the others where this rank has waited long. Any `op` but 0 blocks all of it."""

    def set_recording(self, on: bool, /) -> None: ...
    def take_records(self) -> list[Record]: ...
    def share_bytes(self, own: bytes, /) -> bytes:
        """For a Staging's `move`: an allgather among the ranks of the transfer."""

    def wait_for(self, rank: int, /) -> None:
        """Likewise: says that a rank keeps the transfer waiting, and raises if it is to end."""

    def report_gone(self, ranks: int, /) -> None: ...
    def departures(self) -> Departures: ...
    def failure(self) -> Fault | None: ...
    def depart(self) -> None:
        """Finishes the ops that are ready, and tells the others that this rank is going."""

    def drop_out(self, reason: str, /) -> None:
        """Leaves the job as soon as it can, and fails all ops."""

class Board:
    """The slot at `offset` in the file `fd`. It lasts as long as the process.

    When `doorbell` rings for a question, `dump` gives Python's stacks. If another thread keeps the
    GIL, a child process gets `dump_signal`, whose handler must write them to `dump_fd`.
    """

    def __new__(
        cls, fd: int, offset: int, doorbell: int, dump: Callable[[], bytes], dump_signal: int,
        dump_fd: int, /,
    ) -> Board: ...  # fmt: skip
    def follow(self, engine: Engine, /) -> None:
        """Has an engine that has had no op keep its history here, in place of the last one's."""

    def count_step(self) -> None: ...

class Plan:
    """All that does not change between the ops of one form. It takes a plans.Description."""

    def __new__(cls, engine: Engine, description: Any, /) -> Plan: ...
    def start(self, tensors: Sequence[Any], name: str, blocking: bool, /) -> Handle: ...
    def refuse(self, name: str, reason: str, /) -> None:
        """Makes the other members' op of that name fail."""

class Handle:
    def poll(self) -> bool: ...
    def wait(self) -> list[Any]:
        """If an exception ends the wait for a blocking op, it is abandoned. A recv goes on."""

    def limit(self, seconds: float, /) -> None: ...
    def when_done(self, callback: Callable[[], None], /) -> None: ...
    def is_flagged(self) -> bool: ...
    def last_rank(self) -> int:
        """The member that came to the op last."""

    def root_header(self) -> str: ...

class Names:
    """A series of ops. An unnamed one is `prefix` and a count, and a named one gets `suffix`."""

    def __new__(cls, prefix: str, suffix: str, /) -> Names: ...
    def take(self, given: str | None, /) -> str: ...

class Dispatcher:
    """Starts an op from the plan that it has for the op's form. It first calls each of `queues`."""

    def __new__(cls, queues: list[Callable[[], None]], /) -> Dispatcher: ...
    def on_miss(self, start: Callable[[Any, Any, Any, bool, bool, bytes | None], Any], /) -> None:
        """Sets what starts any other op. That also gets the form, if the op can have one."""

    def start(
        self, framework: Any, call: Any, tensors: Any, in_place: bool, blocking: bool, /
    ) -> FlaggedHandle: ...
    def run(self, framework: Any, call: Any, tensors: Any, in_place: bool, /) -> list[Any]: ...
    def on_profiling(self, flags: dict[str, Any], name: str, enter: Callable[..., Any], /) -> None:
        """While `flags[name]` is True, `enter` gets the arguments of `start` and `waits`."""

    def start_unprofiled(
        self, framework: Any, call: Any, tensors: Any, in_place: bool, blocking: bool, /
    ) -> FlaggedHandle: ...
    def remember(self, form: bytes, plan: Plan, channel: Any, /) -> None: ...
    def form_of(self, framework: Any, call: Any, tensors: Any, /) -> bytes:
        """That of an op which is not in place. It is of use until the plans are forgotten."""

    def forget(self) -> None: ...

class Handles:
    """The numbers that stand for async ops. `on_unknown` gives the result for any other."""

    def __new__(cls, on_unknown: Callable[[Any], None], /) -> Handles: ...
    def issue(self, handle: Any, /) -> int: ...
    def issue_single(self, handle: Any, /) -> int: ...
    def find(self, number: Any, /) -> Any: ...
    def collect(self, number: Any, /) -> Any:
        """Waits, and spends the number unless a signal handler's exception ends the wait."""

    def clear(self) -> None: ...

class Inspection(Protocol):
    checksums: list[int]  # for each member
    not_finite: list[int]  # the positions of those that hold a NaN or an infinity

class Bucket:
    """Gradients in contiguous host memory: the dtype, the address and the bytes of each.

    `copies` has an address for each of them, or 0 for one that is to be left out.
    """

    def __new__(cls, members: Sequence[tuple[str, int, int]], /) -> Bucket: ...
    def form(self) -> bytes:
        """Tells apart the dtypes and shapes of those that a TorchReader has read."""

    def inspect(self) -> Inspection: ...
    def pack(self, copies: Sequence[int], factor: float, /) -> Inspection:
        """Inspects them, and in the same pass fills their copies, with values times `factor`."""

    def unpack(self, copies: Sequence[int], /) -> None:
        """Overwrites them with their copies."""

class TorchReader:
    """Reads ordinary torch tensors without calling the adapter. torch/adapter.py makes it."""

    def __new__(
        cls, types: Sequence[type], ordinary_dtype: Callable[[Any], str | None],
        empty_like: Callable[[Any], Any], note_writes: Callable[[Any], None], large_bytes: int,
        storage_offsets: Any, tensor_offsets: Any, /,
    ) -> TorchReader: ...  # fmt: skip
    def bucket(self, tensors: Sequence[Any], /) -> Bucket | None:
        """None unless all of them are ordinary and contiguous."""

class Relay:
    """A relay's loop, which takes over each descriptor. The root's parent is None and -1."""

    def __new__(
        cls, size: int, own_ranks: int, below: int, tick_seconds: float,
        parent_host: str | None, parent_fd: int, /,
    ) -> Relay: ...  # fmt: skip
    def admit(self, fd: int, ranks: int, host: str, /) -> None: ...
    def release(self) -> None:
        """Lets it end once its last child has left."""

    def run(self) -> RelayState:
        """Returns whenever there is something to tell."""
