"""From hvdrun's arguments to a plan."""

from __future__ import annotations

import logging
import math
import re
import shlex
from argparse import ArgumentTypeError, Namespace
from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import LIBRARY_REMEDY, has_gloo
from hvdbind.runner import flags, handover
from hvdbind.runner.environment import with_startup
from hvdbind.runner.flags import UsageError
from hvdbind.runner.hosts import Host, allocated_hosts, assign, only_here, parse_hosts, read_hosts
from hvdbind.runner.plan import Elasticity, Plan

GRACE_SECONDS = 30

_FOR_ELASTIC_JOBS = (
    "max_np", "slots_per_host", "reset_limit", "elastic_timeout", "blacklist_cooldown_range",
)  # fmt: skip
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)


def parse(arguments: Sequence[str]) -> Namespace:
    parser = flags.parser()
    given, command = parser.split(arguments)
    options = parser.parse_args(given)
    if options.status:  # its flags may follow the job
        options = parser.parse_args(given + parser.split(command[1:])[0])
        command = command[:1] + parser.split(command[1:])[1]
    elif options.stacks or options.json:
        raise UsageError("--stacks and --json go with --status")
    if options.config_file:
        from hvdbind.runner.config_file import read_config  # which imports YAML

        options = parser.parse_args(given, read_config(options.config_file, parser))
    options.given, options.assignments = given, {}
    # horovodrun gives the command to a shell, which takes these for variables.
    while command and (found := _ASSIGNMENT.fullmatch(command[0])):
        options.assignments[found[1]] = found[2]
        del command[0]
    options.command = command
    return options


def make_plan(options: Namespace, as_horovodrun: bool = False) -> Plan:
    _take_allocation(options, as_horovodrun)
    prefers_mpi = as_horovodrun and options.library is None
    if as_horovodrun and options.library == "gloo":  # to which it means no more than "not MPI"
        options.library = None
    if options.num_proc is None or not options.command:
        raise UsageError(
            "give the number of ranks and a command, as in: hvdrun -np 2 python train.py"
        )
    elasticity, hosts = _elasticity(options), _hosts(options)
    spread = True
    if not options.host_discovery_script:
        spread = len(set(assign(hosts, options.num_proc))) > 1
        spread = spread or (bool(elasticity) and len({host.place for host in hosts}) > 1)
    environment = _environment(options, _engine(options, spread, bool(elasticity)))
    engine = environment[settings.ENGINE]
    launcher = engine if engine in handover.ENGINES else None
    if prefers_mpi and engine == "auto" and not elasticity and handover.has_mpi(environment):
        launcher = "mpi"
    _mention_idle_flags(options, bool(elasticity), launcher)
    as_torch = settings.is_as_torch(environment)
    if as_torch and engine == "horovod":
        raise UsageError("--as-torch needs the native engine. Leave the engine at auto")
    is_horovods = as_horovodrun or options.as_horovod or engine == "horovod"
    for_torch = options.torch_distributed or as_torch or not (elasticity or is_horovods)
    return Plan(
        command=options.command,
        assignments=_assignments(options, environment),
        size=options.num_proc,
        hosts=hosts,
        environment=environment,
        ssh_options=_ssh_options(options),
        start_timeout=options.start_timeout or seconds_in("HOROVOD_START_TIMEOUT", 30, environment),
        grace_period=GRACE_SECONDS if options.grace_period is None else options.grace_period,
        mpi_options=shlex.split(f"{options.binding_args} {options.mpi_args}"),
        horovodrun_options=_for_horovodrun(options, hosts),
        log_folder=options.output_filename,
        timestamps=options.prefix_output_with_timestamp,
        verbose=options.verbose,
        elasticity=elasticity,
        handover=launcher,
        for_torch=for_torch,
    )


def seconds_in(name: str, default: float, environment: Mapping[str, str]) -> float:
    """A time limit that a variable may set."""
    try:
        return flags.amount(environment[name]) if environment.get(name) else default
    except ArgumentTypeError as error:
        raise ValueError(f"{name}: {error}.") from None


def _mention_idle_flags(options: Namespace, is_elastic: bool, launcher: str | None) -> None:
    """horovodrun accepts these where they mean nothing, so its command lines must still run."""
    needs = {
        "--min-np or --host-discovery-script": () if is_elastic else _FOR_ELASTIC_JOBS,
        "--mpi": () if launcher else ("mpi_args", "binding_args"),
        "a job that hvdrun starts itself, as with --gloo": ("grace_period",) if launcher else (),
    }
    variables = {**settings.environment(), **options.assignments, **_flagged(options)}
    if vars(options)[settings.STATE_SECONDS] is not None and not variables.get(settings.STATE_DIR):
        raise UsageError("--state-seconds needs --state-dir")
    for need, names in needs.items():
        for name in names:
            if vars(options)[name] not in (None, ""):
                logging.getLogger("hvdbind").warning(
                    "hvdrun: --%s has no effect here. It needs %s.", name.replace("_", "-"), need
                )


def _take_allocation(options: Namespace, even_with_a_size: bool) -> None:
    """Fills in the hosts, and if need be the size, from those that LSF has given the job."""
    is_placed = options.hosts is not None or options.hostfile or options.host_discovery_script
    if is_placed or not (even_with_a_size or options.num_proc is None):
        return
    if hosts := allocated_hosts(settings.environment(), options.num_proc):
        options.hosts = ",".join(map(str, hosts))
        options.num_proc = options.num_proc or sum(host.slots for host in hosts)


def _hosts(options: Namespace) -> list[Host]:
    if options.hostfile:
        return read_hosts(options.hostfile)
    if options.hosts is not None:
        return parse_hosts(options.hosts)
    if options.host_discovery_script:
        return only_here(1)  # where the command is looked for
    return only_here(max(options.num_proc, options.max_np or 0))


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
    timeout = options.elastic_timeout
    if timeout is None:
        variables = {**settings.environment(), **options.assignments}
        timeout = seconds_in("HOROVOD_ELASTIC_TIMEOUT", 600, variables)
    script, slots = options.host_discovery_script, options.slots_per_host or 1
    return Elasticity(least, most, script, slots, timeout, options.reset_limit, cooldown)


def _engine(options: Namespace, spread: bool, elastic: bool) -> str:
    assigned = options.assignments.get(settings.ENGINE, "").strip().lower()
    if assigned not in ("", *settings.ENGINES):
        raise UsageError(f"{settings.ENGINE} must be one of {', '.join(settings.ENGINES)}")
    engine: str = options.engine or assigned or settings.engine()
    if engine == "horovod":
        if vars(options)[settings.REPORT]:
            raise UsageError("--report needs the native engine. Leave the engine at auto")
        return engine
    if options.library == "jsrun":
        raise UsageError("--jsrun needs --engine horovod. Or call jsrun itself, which MPI serves")
    if options.library and options.engine not in (None, "auto", options.library):
        raise UsageError(f"--{options.library} contradicts --engine {options.engine}")
    engine = options.library or engine
    finds_gloo = has_gloo()
    if engine == "auto" and spread and not (elastic or finds_gloo) and find_spec("mpi4py"):
        return "mpi"
    if engine == "mpi" and elastic:
        raise UsageError("MPI cannot survive a lost rank, so an elastic job needs another engine")
    if engine == "shm" and spread and not options.host_discovery_script:
        raise UsageError("the shm engine spans one host. Leave the engine at auto")
    needs_gloo = engine == "gloo" or (engine == "auto" and spread)
    if needs_gloo and not finds_gloo and not options.host_discovery_script:
        raise UsageError(
            "this job needs Gloo, which comes with torch, or else MPI. One host needs neither, "
            f"without --gloo. {LIBRARY_REMEDY}"
        )
    return engine


def _flagged(options: Namespace) -> dict[str, str]:
    return {k: str(v) for k, v in vars(options).items() if k.isupper() and v is not None}


def _environment(options: Namespace, engine: str) -> dict[str, str]:
    flagged = _flagged(options)
    if options.network_interface:
        names = ",".join(options.network_interface)
        flagged.update({settings.INTERFACE: names, "NCCL_SOCKET_IFNAME": names})
    ours = {name: value for name, value in options.assignments.items() if _is_setting(name)}
    environment = {**settings.environment(), **flagged, **ours, settings.ENGINE: engine}
    return _with_folders(environment, options.as_horovod, settings.is_as_torch(environment))


def _with_folders(variables: dict[str, str], as_horovod: bool, as_torch: bool) -> dict[str, str]:
    variables = settings.with_alias(variables) if as_horovod else variables
    return with_startup(variables) if as_torch else variables


def _is_setting(name: str) -> bool:
    """The launcher must know of these as well. Any other variable is for the ranks alone."""
    return name.startswith(("HOROVOD_", "HVDBIND_"))


def _assignments(options: Namespace, environment: Mapping[str, str]) -> dict[str, str]:
    theirs = {name: value for name, value in options.assignments.items() if not _is_setting(name)}
    if "PYTHONPATH" not in theirs:
        return theirs
    return _with_folders(theirs, options.as_horovod, settings.is_as_torch(environment))


def _ssh_options(options: Namespace) -> list[str]:
    port, identity = options.ssh_port, options.ssh_identity_file
    return ["-p", str(port)] * bool(port) + ["-i", str(identity)] * bool(identity)


def _for_horovodrun(options: Namespace, hosts: list[Host]) -> list[str]:
    """The flags as they were given, less our own, and with the hosts in a form that it reads."""
    ours = flags.Parser(add_help=False, allow_abbrev=False)
    ours.add_argument("--engine", "--grace-period", "-H", "--hosts", "-hostfile", "--hostfile")
    ours.add_argument("--state-dir", "--state-seconds")
    ours.add_argument("--as-horovod", "--torch-distributed", action="store_true")
    listed = ["-H", ",".join(map(str, hosts))] * bool(options.hosts or options.hostfile)
    return [*listed, *ours.parse_known_args(options.given)[1]]
