"""Ranks on Horovod or on MPI meet through that library's own launcher."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections import Counter

from hvdbind.contract import settings
from hvdbind.runner import environment
from hvdbind.runner.hosts import HERE, Host, assign
from hvdbind.runner.plan import Plan

Command = tuple[list[str], dict[str, str]]  # with its environment

ENGINES = ("horovod", "mpi")

_VENDOR = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.get_vendor()[0])
"""


def command_for(plan: Plan) -> Command:
    return _mpiexec(plan) if plan.engine == "mpi" else _horovodrun(plan)


def _installed(name: str, plan: Plan) -> list[str]:
    """Every program of that name, the one beside this Python first."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path(plan.environment)]
    return list(dict.fromkeys(filter(None, (shutil.which(name, path=f) for f in folders))))


def _horovodrun(plan: Plan) -> Command:
    """The ranks keep the alias, which would break horovodrun."""
    if not (programs := _installed("horovodrun", plan)):
        raise FileNotFoundError(
            "The horovod engine needs horovodrun, which is not installed. "
            "Install Horovod, or leave the engine at auto."
        )
    base = environment.inherited(plan.environment)
    restore = ["env", f"PYTHONPATH={base.get('PYTHONPATH', '')}"]
    command = [programs[0], *plan.horovodrun_options, *restore, *plan.command]
    return command, settings.with_alias(base, False)


def _mpiexec(plan: Plan) -> Command:
    vendor = _ask([sys.executable, "-c", _VENDOR], plan).strip()
    if not vendor:
        raise FileNotFoundError(
            "The mpi engine needs mpi4py and an MPI library. Run: pip install mpi4py mpich"
        )
    open_mpi = vendor == "Open MPI"
    for program in _installed("mpiexec", plan):
        version = _ask([program, "--version"], plan)
        if open_mpi == ("Open MPI" in version or "OpenRTE" in version):
            return (_open_mpi if open_mpi else _hydra)(program, plan, *_layout(plan))
    raise FileNotFoundError(f"mpi4py uses {vendor}, whose mpiexec is not on PATH. Add its folder.")


def _ask(command: list[str], plan: Plan) -> str:
    return subprocess.run(command, env=plan.environment, capture_output=True, text=True).stdout


def _layout(plan: Plan) -> tuple[str, dict[str, str]]:
    """The hosts in use, if any is not this one, and the ranks' variables."""
    counts = Counter(assign(plan.hosts, plan.size))
    names = {host.place: host.name for host in plan.hosts}
    hosts = ",".join(str(Host(names[place], count)) for place, count in counts.items())
    cores = len(os.sched_getaffinity(0))
    limits = environment.thread_limits(plan.environment, cores, max(counts.values()))
    return "" if set(counts) == {HERE} else hosts, {
        **environment.inherited(plan.environment),
        **limits,
    }


def _open_mpi(program: str, plan: Plan, hosts: str, variables: dict[str, str]) -> Command:
    # As variables, so that --mpi-args can override them.
    defaults = {"hwloc_base_binding_policy": "none", "rmaps_base_mapping_policy": "slot"}
    if plan.ssh_options:
        defaults["plm_rsh_args"] = " ".join(plan.ssh_options)
    if names := ",".join(settings.interfaces(plan.environment)):
        defaults.update(btl_tcp_if_include=names, oob_tcp_if_include=names)
    options = ["--allow-run-as-root", "--oversubscribe", "--tag-output", "-n", str(plan.size)]
    options += ["--timestamp-output"] * plan.timestamps
    options += ["--output-filename", str(plan.log_folder)] * bool(plan.log_folder)
    if hosts:
        options += ["-H", hosts]
        options += [
            word for name in environment.for_other_hosts(variables) for word in ("-x", name)
        ]
    variables = {**{f"OMPI_MCA_{name}": value for name, value in defaults.items()}, **variables}
    return [program, *options, *plan.mpi_options, *plan.command], variables


def _hydra(program: str, plan: Plan, hosts: str, variables: dict[str, str]) -> Command:
    """MPICH's launcher, and that of its relatives. It passes every variable on."""
    options = ["-prepend-rank", "-n", str(plan.size), *["-hosts", hosts] * bool(hosts)]
    if names := settings.interfaces(plan.environment):
        options += ["-iface", names[0]]
        variables = {"FI_TCP_IFACE": names[0], "UCX_NET_DEVICES": ",".join(names), **variables}
    if plan.log_folder:
        for rank in range(plan.size):
            os.makedirs(f"{plan.log_folder}/rank.{rank}", exist_ok=True)
        options += ["-outfile-pattern", f"{plan.log_folder}/rank.%r/stdout"]
        options += ["-errfile-pattern", f"{plan.log_folder}/rank.%r/stderr"]
    if plan.ssh_options:
        variables = {"HYDRA_LAUNCHER_EXTRA_ARGS": shlex.join(plan.ssh_options), **variables}
    return [program, *options, *plan.mpi_options, *plan.command], variables
