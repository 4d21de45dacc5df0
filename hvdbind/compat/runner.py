"""These are `horovod.run` and the parts of `horovod.runner` that clients import.

They have those names under the stand-in or the alias.
"""

from __future__ import annotations

import hmac
import secrets
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Callable, TypeVar

from hvdbind.bootstrap import settings
from hvdbind.runner import cli
from hvdbind.runner.discovery import run_script
from hvdbind.runner.function import run_with
from hvdbind.runner.hosts import decode_hosts

T = TypeVar("T")


def run_commandline() -> None:
    """Runs horovodrun on `sys.argv`, and exits with its status if that is a failure."""
    if status := cli.horovodrun():
        sys.exit(status)


def run(
    func: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Any = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: Any = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Any = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """As `hvdbind.run`, with keywords that mean what hvdrun's flags of the same names do.

    `use_mpi=True` starts a job of fixed size on this host through `mpiexec` if that is installed,
    so that the function can use mpi4py. `use_gloo` has no effect, as HVDBIND_ENGINE chooses the
    engine, and neither has `disable_cache`, as there is no cache. `executable` is the ranks'
    Python.
    """
    if use_gloo and use_mpi:
        raise ValueError("Give use_gloo or use_mpi, not both.")
    if hosts and hostfile:
        raise ValueError("Give hosts or hostfile, not both.")
    names = network_interfaces or network_interface
    options = {
        "min-np": min_num_proc or min_np,
        "max-np": max_num_proc or max_np,
        "slots-per-host": slots,
        "reset-limit": reset_limit,
        "hosts": hosts or None,
        "hostfile": hostfile or None,
        "host-discovery-script": host_discovery_script,
        "start-timeout": start_timeout,
        "ssh-port": ssh_port,
        "ssh-identity-file": ssh_identity_file,
        "output-filename": output_filename,
        "mpi-args": mpi_args,
        "network-interfaces": names and (names if isinstance(names, str) else ",".join(names)),
    }
    flags = [f"--{flag}={value}" for flag, value in options.items() if value is not None]
    flags += ["--blacklist-cooldown-range", *map(str, cooldown_range)] if cooldown_range else []
    flags += ["--verbose"] * bool(verbose)
    size = num_proc if np is None else np
    return run_with(func, args, kwargs, size, executable or sys.executable, flags, bool(use_mpi))


# `horovod.runner.elastic.discovery`: what an elastic executor's `settings.discovery` can be.

SCRIPT_SECONDS = 30


class HostDiscovery:
    """The base of what the `settings.discovery` of an elastic executor can be."""

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Returns the number of slots on each host that the job may use now."""
        raise NotImplementedError


class HostDiscoveryScript(HostDiscovery):
    """Runs a shell command that prints hosts. One that it gives without slots has `slots`."""

    def __init__(self, discovery_script: str, slots: int | None) -> None:
        self._script, self._slots = discovery_script, slots or 1

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Returns the number of slots on each host that the command prints.

        Raises RuntimeError if the command fails, and ValueError if its list cannot be read.
        """
        try:
            output = run_script(self._script, SCRIPT_SECONDS)
        except OSError as error:
            raise RuntimeError(f"The discovery script failed: {error}") from None
        return dict(decode_hosts(output, self._slots))


class FixedHosts(HostDiscovery):
    """Always finds the hosts in `host_slots`, which has the number of slots on each."""

    def __init__(self, host_slots: Mapping[str, int]) -> None:
        self.set(host_slots)

    def set(self, host_slots: Mapping[str, int]) -> None:
        """Replaces the hosts and their slots."""
        self._slots = dict(host_slots)

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        return self._slots


# `horovod.runner.util.threads`


def in_thread(
    target: Callable[..., Any],
    args: tuple[Any, ...] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    """Starts a thread and returns it. `silent` hides its exception."""
    if not isinstance(args, tuple):
        raise ValueError(f"args must be a tuple, not {args!r}. For one argument, write (arg,).")

    def work() -> None:
        with suppress(*[Exception] * silent):
            target(*args)

    thread = threading.Thread(target=work, name=name, daemon=daemon)
    thread.start()
    return thread


# `horovod.runner.common.util.env`


def get_env_rank_and_size() -> tuple[int, int]:
    """As the launcher's variables have them, which is (0, 1) without a launcher."""
    try:
        launch = settings.checked_launch()
    except ValueError as error:
        raise RuntimeError(str(error)) from None
    if launch.rank is None or launch.size is None:
        raise RuntimeError(
            f"{launch.launcher} does not tell both the rank and the size. Ask after hvd.init()."
        )
    return launch.rank, launch.size


# `horovod.runner.common.util.secret`. hvdbind's own jobs draw their secrets by themselves.

SECRET_LENGTH = DIGEST_LENGTH = 32


def make_secret_key() -> bytes:
    return secrets.token_bytes(SECRET_LENGTH)


def compute_digest(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")


def check_digest(key: bytes, message: bytes, digest: bytes) -> bool:
    return hmac.compare_digest(digest, compute_digest(key, message))


# `horovod.runner.common.util.timeout`


class TimeoutException(TimeoutError):
    @property
    def message(self) -> str:
        return str(self)


class Timeout:
    """A deadline `timeout` seconds from now. `message` may hold the field `{activity}`."""

    def __init__(self, timeout: float, message: str) -> None:
        self._seconds, self._message = timeout, message
        self._deadline = time.monotonic() + timeout

    def remaining(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def timed_out(self) -> bool:
        return not self.remaining()

    def check_time_out_for(self, activity: str) -> None:
        if self.timed_out():
            text = self._message.format(activity=activity).rstrip(". ")
            raise TimeoutException(f"{text}. Timeout after {self._seconds} seconds.")
