"""`horovod.run` with all of its keywords, and `horovod.runner.launch`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Callable, TypeVar

from hvdbind.runner import cli
from hvdbind.runner.function import run_with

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
    """`hvdbind.run` with hvdrun's options. docs/migration.md says which have no effect."""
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
