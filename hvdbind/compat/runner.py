"""`horovod.run`, with all of its keywords."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable, TypeVar

from hvdbind.runner.function import run_with
from hvdbind.runner.hosts import check_local, parse_hosts

T = TypeVar("T")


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
    """`hvdbind.run` on this host. docs/migration.md says which keywords have no effect."""
    if host_discovery_script or min_num_proc or min_np:
        raise NotImplementedError("hvdbind has no elastic training. Give a fixed num_proc.")
    if hosts and hostfile:
        raise ValueError("Give hosts or hostfile, not both.")
    if use_gloo and use_mpi:
        raise ValueError("Give use_gloo or use_mpi, not both.")
    size = num_proc if np is None else np
    if hosts or hostfile:
        check_local(parse_hosts(hosts or Path(str(hostfile)).read_text("utf-8-sig")), size)
    return run_with(func, args, kwargs, size, executable or sys.executable, output_filename)
