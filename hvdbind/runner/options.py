"""From hvdrun's arguments to a plan."""

from __future__ import annotations

import importlib.util
import math
import shlex
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from hvdbind.contract import settings
from hvdbind.runner import flags
from hvdbind.runner.flags import UsageError
from hvdbind.runner.hosts import HERE, Host, assign, parse_hosts
from hvdbind.runner.plan import Elasticity, Plan


def parse(arguments: Sequence[str]) -> Namespace:
    parser = flags.parser()
    options = parser.parse_args(arguments)
    if options.config_file:
        from hvdbind.runner.config_file import read_config

        options = parser.parse_args(arguments, read_config(options.config_file, parser))
    options.given = arguments[: len(arguments) - len(options.command)]
    options.command = options.command[options.command[:1] == ["--"] :]
    return options


def make_plan(options: Namespace) -> Plan:
    if options.num_proc is None or not options.command:
        raise UsageError(
            "give the number of ranks and a command, as in: hvdrun -np 2 python train.py"
        )
    hosts, elasticity = _hosts(options), _elasticity(options)
    spread = bool(options.host_discovery_script) or len({host.place for host in hosts}) > 1
    if not options.host_discovery_script:
        spread = len(set(assign(hosts, options.num_proc))) > 1 or (spread and bool(elasticity))
    environment = _environment(options, _engine(options, spread, bool(elasticity)))
    default_timeout = float(environment.get("HOROVOD_START_TIMEOUT") or 30)
    return Plan(
        command=options.command,
        size=options.num_proc,
        hosts=hosts,
        environment=environment,
        ssh_options=_ssh_options(options),
        start_timeout=options.start_timeout or default_timeout,
        mpi_options=shlex.split(f"{options.binding_args} {options.mpi_args}"),
        horovodrun_options=_for_horovodrun(options, hosts),
        log_folder=options.output_filename,
        timestamps=options.prefix_output_with_timestamp,
        verbose=options.verbose,
        elasticity=elasticity,
    )


def _hosts(options: Namespace) -> list[Host]:
    if options.hostfile:
        return parse_hosts(Path(options.hostfile).read_text("utf-8-sig"))
    if options.hosts is not None:
        return parse_hosts(options.hosts)
    return [Host(HERE, max(options.num_proc, options.max_np or 0))]


def _elasticity(options: Namespace) -> Elasticity | None:
    if not (options.min_np or options.host_discovery_script):
        return None
    # As in Horovod, a job takes every host that a script finds, unless it is told a limit.
    unlimited = math.inf if options.host_discovery_script else options.num_proc
    least, most = options.min_np or options.num_proc, options.max_np or unlimited
    if not least <= options.num_proc <= most:
        raise UsageError(f"-np {options.num_proc} must lie between --min-np and --max-np")
    cooldown = options.blacklist_cooldown_range
    if cooldown and cooldown[0] > cooldown[1]:
        raise UsageError("--blacklist-cooldown-range takes the shortest time, then the longest")
    timeout = 600 if options.elastic_timeout is None else options.elastic_timeout
    script, slots = options.host_discovery_script, options.slots_per_host or 1
    return Elasticity(least, most, script, slots, timeout, options.reset_limit, cooldown)


def _engine(options: Namespace, spread: bool, elastic: bool) -> str:
    engine: str = options.engine or settings.engine()
    if engine == "horovod":
        if vars(options)[settings.REPORT]:
            raise UsageError("--report needs the native engine. Leave the engine at auto")
        return engine
    if options.library == "jsrun":
        raise UsageError("--jsrun needs --engine horovod. Or call jsrun itself, which MPI serves")
    if options.library and options.engine not in (None, "auto", options.library):
        raise UsageError(f"--{options.library} contradicts --engine {options.engine}")
    engine = options.library or engine
    has = importlib.util.find_spec
    if engine == "auto" and spread and not elastic and not has("torch") and has("mpi4py"):
        return "mpi"
    if engine == "mpi" and elastic:
        raise UsageError("MPI cannot survive a lost rank, so an elastic job needs another engine")
    if engine == "shm" and spread and not options.host_discovery_script:
        raise UsageError("the shm engine spans one host. Leave the engine at auto")
    needs_gloo = engine == "gloo" or (engine == "auto" and spread)
    if needs_gloo and not has("torch") and not options.host_discovery_script:
        raise UsageError(
            "this job needs Gloo, which comes with torch, whatever framework you train with. "
            "Run: pip install 'torch>=2.1'. One host needs neither that nor --gloo"
        )
    return engine


def _environment(options: Namespace, engine: str) -> dict[str, str]:
    flagged = {k: str(v) for k, v in vars(options).items() if k.isupper() and v is not None}
    if options.network_interface:
        names = ",".join(options.network_interface)
        flagged.update({settings.INTERFACE: names, "NCCL_SOCKET_IFNAME": names})
    environment = {**settings.environment(), **flagged, settings.ENGINE: engine}
    return settings.with_alias(environment) if options.as_horovod else environment


def _ssh_options(options: Namespace) -> list[str]:
    port, identity = options.ssh_port, options.ssh_identity_file
    return ["-p", str(port)] * bool(port) + ["-i", str(identity)] * bool(identity)


def _for_horovodrun(options: Namespace, hosts: list[Host]) -> list[str]:
    """The flags as they were given, less our own, and with the hosts in a form that it reads."""
    ours = flags.Parser(add_help=False, allow_abbrev=False)
    ours.add_argument("--engine", "-H", "--hosts", "-hostfile", "--hostfile")
    ours.add_argument("--as-horovod", action="store_true")
    listed = ["-H", ",".join(map(str, hosts))] * bool(options.hosts or options.hostfile)
    return [*listed, *ours.parse_known_args(options.given)[1]]
