"""Ranks on Horovod or on MPI meet through that library's own launcher."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import is_under_quota, usable_cores
from hvdbind.bootstrap.mpi import mpi_vendor
from hvdbind.runner import environment, padding
from hvdbind.runner.hosts import HERE, Host, assign
from hvdbind.runner.plan import Plan

ENGINES = ("horovod", "mpi")
_STAND_IN = b"hvdbind.runner.cli"  # which the script of the stand-in's horovodrun imports
_TAG = rb"\[\d+,(\d+)\]<std[a-z]+>:"  # Open MPI's, which MPICH is told to write too


class Invocation(NamedTuple):
    """How to run a launcher, and how to read its output."""

    command: list[str]
    environment: dict[str, str]
    tag: re.Pattern[bytes] | None = None  # before each piece of a rank's output, with its number
    filler: bytes = b""  # which is no part of the output


def invocation_for(plan: Plan) -> Invocation:
    for host in plan.hosts:
        if host.is_ipv6:
            raise ValueError(
                f"The launcher of the {plan.handover} engine cannot read the IPv6 address "
                f"{host.name}. Give the host by its name, or use --gloo."
            )
    return _mpiexec(plan) if plan.handover == "mpi" else _horovodrun(plan)


def _installed(name: str, variables: Mapping[str, str]) -> list[str]:
    """Every program of that name, the one beside this Python first."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path(variables)]
    return list(dict.fromkeys(filter(None, (shutil.which(name, path=f) for f in folders))))


def _horovodrun(plan: Plan) -> Invocation:
    """The ranks keep the alias, which would break horovodrun."""
    found = _installed("horovodrun", plan.environment)
    if not (programs := [path for path in found if _STAND_IN not in Path(path).read_bytes()]):
        raise FileNotFoundError(
            "The horovod engine needs horovodrun, which is not installed. "
            "Install Horovod, or leave the engine at auto."
        )
    base = environment.inherited(plan.environment)
    ranks = _with_variables({"PYTHONPATH": base.get("PYTHONPATH", ""), **plan.assignments}, plan)
    command = [programs[0], *plan.horovodrun_options, *ranks]
    return Invocation(command, settings.with_alias(base, False))


def _with_variables(variables: dict[str, str], plan: Plan) -> list[str]:
    """The ranks' command, with variables that their launcher must not have itself."""
    if not variables:
        return plan.command
    # env would take a program with = in its name for one more variable.
    shield = ["/bin/sh", "-c", 'exec "$@"', "sh"] * ("=" in plan.command[0])
    return ["env", *map("=".join, variables.items()), *shield, *plan.command]


class _Mpiexec(NamedTuple):
    path: str
    version: str
    is_open_mpi: bool


def _find_mpiexec(variables: Mapping[str, str]) -> _Mpiexec:
    """The one that belongs to mpi4py's library."""
    if not (vendor := mpi_vendor(variables)):
        raise FileNotFoundError(
            "The mpi engine needs mpi4py and an MPI library. Run: pip install mpi4py mpich"
        )
    is_open_mpi = vendor == "Open MPI"
    for program in _installed("mpiexec", variables):
        version = subprocess.run(
            [program, "--version"], env=variables, capture_output=True, text=True
        ).stdout
        if is_open_mpi == ("Open MPI" in version or "OpenRTE" in version):
            return _Mpiexec(program, version, is_open_mpi)
    raise FileNotFoundError(f"mpi4py uses {vendor}, whose mpiexec is not on PATH. Add its folder.")


def has_mpi(variables: Mapping[str, str]) -> bool:
    try:
        return bool(_find_mpiexec(variables))
    except FileNotFoundError:
        return False


def _mpiexec(plan: Plan) -> Invocation:
    mpiexec = _find_mpiexec(plan.environment)
    plan = plan._replace(command=_with_variables(plan.assignments, plan))
    return (_open_mpi if mpiexec.is_open_mpi else _hydra)(mpiexec, plan, *_layout(plan))


def _layout(plan: Plan) -> tuple[str, dict[str, str]]:
    """The hosts in use, if any is not this one, and the ranks' variables."""
    counts = Counter(assign(plan.hosts, plan.size))
    names = {host.place: host.name for host in plan.hosts}
    hosts = ",".join(str(Host(names[place], count)) for place, count in counts.items())
    limits = environment.thread_limits(
        plan.rank_environment, usable_cores(), is_under_quota(), max(counts.values())
    )
    return "" if set(counts) == {HERE} else hosts, {
        **environment.inherited(plan.environment),
        **limits,
    }


def _open_mpi(mpiexec: _Mpiexec, plan: Plan, hosts: str, variables: dict[str, str]) -> Invocation:
    # As variables, so that --mpi-args can override them.
    defaults = {"hwloc_base_binding_policy": "none", "rmaps_base_mapping_policy": "slot"}
    if plan.ssh_options:
        defaults["plm_rsh_args"] = " ".join(plan.ssh_options)
    if names := ",".join(settings.interfaces(plan.environment)):
        defaults.update(btl_tcp_if_include=names, oob_tcp_if_include=names)
    options = ["--allow-run-as-root", "--oversubscribe", "-n", str(plan.size)]
    if hosts:
        options += ["-H", hosts]
        options += [
            word for name in environment.for_other_hosts(variables) for word in ("-x", name)
        ]
    variables = {**{f"OMPI_MCA_{name}": value for name, value in defaults.items()}, **variables}
    command = [mpiexec.path, *options, *plan.mpi_options]
    if not re.search(r"\) [1-4]\.", mpiexec.version):
        # Unless its output is raw, it joins the unfinished lines of different ranks and streams.
        command += ["--output", "tag:raw", *plan.command]
        return Invocation(command, variables, re.compile(_TAG + b" ?"))
    command += ["--tag-output", sys.executable, "-I", "-S", padding.__file__, *plan.command]
    return Invocation(command, variables, re.compile(_TAG), padding.FILLER)


def _hydra(mpiexec: _Mpiexec, plan: Plan, hosts: str, variables: dict[str, str]) -> Invocation:
    """MPICH's launcher, and that of its relatives. It passes every variable on."""
    options = ["-prepend-pattern", "[0,%r]<stdout>:", "-n", str(plan.size)]
    options += ["-hosts", hosts] * bool(hosts)
    if names := settings.interfaces(plan.environment):
        options += ["-iface", names[0]]
        variables = {"FI_TCP_IFACE": names[0], "UCX_NET_DEVICES": ",".join(names), **variables}
    if plan.ssh_options:
        variables = {"HYDRA_LAUNCHER_EXTRA_ARGS": shlex.join(plan.ssh_options), **variables}
    command = [mpiexec.path, *options, *plan.mpi_options, *plan.command]
    return Invocation(command, variables, re.compile(_TAG))
