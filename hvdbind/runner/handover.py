"""Ranks on Horovod or on MPI meet through that library's own launcher."""

from __future__ import annotations

import os
import re
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import is_under_quota, usable_cores
from hvdbind.bootstrap.mpi import mpi_vendor
from hvdbind.runner import environment, padding, start_rank, store_site, torch_variables
from hvdbind.runner.hosts import HERE, Host, assign, own_name
from hvdbind.runner.output import BUSY_HOLD_SECONDS, HOLD_SECONDS, PIPE_BYTES, Relay
from hvdbind.runner.plan import Plan
from hvdbind.runner.signals import Lifeline, Signals
from hvdbind.runner.store_site import Site

ENGINES = ("horovod", "mpi")
_STAND_IN = b"hvdbind.runner.cli"  # which the script of the stand-in's horovodrun imports
_TAG = rb"\[\d+,(\d+)\]<std[a-z]+>:"  # Open MPI's, which MPICH is told to write too


class Invocation(NamedTuple):
    """How to run a launcher, and how to read its output."""

    command: list[str]
    environment: dict[str, str]
    tag: re.Pattern[bytes] | None = None  # before each piece of a rank's output, with its number
    filler: bytes = b""  # which is no part of the output


@contextmanager
def invocation_for(plan: Plan) -> Iterator[Invocation]:
    """Where it can, it holds the port of torch's store until the block ends."""
    for host in plan.hosts:
        if host.is_ipv6:
            raise ValueError(
                f"The launcher of the {plan.handover} engine cannot read the IPv6 address "
                f"{host.name}. Give the host by its name, or use --gloo."
            )
    mpiexec = _find_mpiexec(plan.environment) if plan.handover == "mpi" else None
    with ExitStack() as stack:
        command = _with_variables(plan.assignments, plan.command)
        if plan.for_torch:
            command = _for_torch(plan, mpiexec, command, stack)
        plan = plan._replace(command=command)
        yield _mpiexec(mpiexec, plan) if mpiexec else _horovodrun(plan)


def _for_torch(
    plan: Plan, mpiexec: _Mpiexec | None, command: list[str], stack: ExitStack
) -> list[str]:
    """The ranks' command, with torchrun's variables."""
    script = [sys.executable, "-I", "-S", start_rank.__file__]
    if plan.elasticity:
        return [*script, start_rank.NO_STORE, start_rank.NO_STORE, "-:0", *command]
    counts = Counter(assign(plan.hosts, plan.size))
    names = {place: place.rpartition("@")[2] for place in counts}
    names[HERE] = own_name(plan.hosts, is_whole_job=False)
    first, peer, *_ = [*counts, ""]
    arguments = names.get(peer, ""), settings.interfaces(plan.environment)
    site = Site("", store_site.USUAL_PORT, "")
    if mpiexec and (plan.mpi_options or first != HERE):  # its options may move rank 0
        site = _ask_for_site(mpiexec, plan, *arguments) or site
    if HERE in counts and (
        site.hostname == socket.gethostname() if site.hostname else first == HERE
    ):
        first, site = HERE, stack.enter_context(store_site.reserved(*arguments))
    outward = site.address or site.hostname or names[first]
    addresses = [torch_variables.address(plan.environment, outward, each) for each in (True, False)]
    hosts = [Host(names[place], counts[place]) for place in dict.fromkeys([first, *counts])]
    command = [*script, *addresses, ",".join(map(str, hosts)), *command]
    return _with_variables(torch_variables.of_job(plan.environment, site.port), command)


def _ask_for_site(mpiexec: _Mpiexec, plan: Plan, peer: str, interfaces: list[str]) -> Site | None:
    """Through a small job, since only mpiexec may know how to reach rank 0's host.

    That is the first one, or else this one, which Open MPI puts first. If the job fails, the real
    one has a better message, or may need no store.
    """
    places = assign(plan.hosts, plan.size)
    hosts = [Host(place, 1) for place in dict.fromkeys(places) if place in (places[0], HERE)]
    script = [sys.executable, "-I", "-S", store_site.__file__, peer or "-", *interfaces]
    small = plan._replace(size=len(hosts), hosts=hosts, command=script)
    command, variables, *_ = _mpiexec(mpiexec, small)
    with suppress(subprocess.TimeoutExpired):
        said = subprocess.run(
            command, env=variables, input=b"", capture_output=True, timeout=plan.start_timeout
        ).stdout.decode(errors="replace")
        if found := re.search(r",0\]<stdout>: ?site (\S*) (\d+) ([\w.-]+)", said):
            return Site(found[1], int(found[2]), found[3])
    return None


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
    ranks = _with_variables({"PYTHONPATH": base.get("PYTHONPATH", "")}, plan.command)
    command = [programs[0], *plan.horovodrun_options, *ranks]
    return Invocation(command, settings.with_alias(base, False))


def _with_variables(variables: dict[str, str], command: list[str]) -> list[str]:
    """The ranks' command, with variables that their launcher must not have itself."""
    if not variables:
        return command
    # env would take a program with = in its name for one more variable.
    shield = ["/bin/sh", "-c", 'exec "$@"', "sh"] * ("=" in command[0])
    return ["env", *map("=".join, variables.items()), *shield, *command]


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


def _mpiexec(mpiexec: _Mpiexec, plan: Plan) -> Invocation:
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


# Runs mpiexec or horovodrun as a child, and relays its output, the input and signals.
#
# mpiexec tags each piece of output as it comes, so the lines of ranks that print at once are mixed.
# Here the tags give each piece back to its rank, and the lines are put together as in any other
# job.

POLL_SECONDS = 0.02

_HELPERS = re.compile(r"hydra_|pmi_proxy|orted|prted|ssh$")
_TAG_START = re.compile(rb"\[[\d,]*(\](<[a-z]*(>:?)?)?)?\Z")


def run(plan: Plan) -> int:
    """Returns the launcher's exit status. A signal that ends the job is raised again here."""
    with invocation_for(plan) as invocation:
        return _run(plan, invocation)


def _run(plan: Plan, invocation: Invocation) -> int:
    relay = Relay(
        plan.size, plan.log_folder if invocation.tag else None, plan.timestamps, plan.output
    )
    if plan.verbose:
        relay.say(f"handing over to {shlex.join(invocation.command)}")
    for rank in range(plan.size):
        relay.add(rank)
    with Signals() as signals, closing(relay), ExitStack() as stack:
        lifeline = stack.enter_context(closing(Lifeline()))
        # In a session of its own, or it would get Ctrl-C twice and take that for an order to kill.
        process = subprocess.Popen(
            invocation.command,
            bufsize=0,
            env=invocation.environment,
            stdin=subprocess.PIPE if os.isatty(0) else None,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[lifeline.descriptor],
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        lifeline.tie(process.pid)
        _Attendant(process, invocation, relay, signals).attend()
    if relay.is_broken():
        raise BrokenPipeError("the reader of the output has ended.")
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


class _Untagger:
    """Gives each piece of one of the launcher's streams to the rank that wrote it.

    A piece runs from a tag to the next tag or the end of the line. The rest is the launcher's own.
    """

    def __init__(self, stream: int, invocation: Invocation, relay: Relay) -> None:
        self._stream, self._invocation, self._relay = stream, invocation, relay
        self._rank: int | None = None  # whose piece is unfinished
        self._held = b""  # what may be the start of a tag

    def feed(self, data: bytes) -> None:
        """No data means that no more is waiting, and so that no tag is half read."""
        tag, text = self._invocation.tag, (self._held + data).replace(self._invocation.filler, b"")
        start = _TAG_START.search(text) if data else None
        cut = start.start() if start else len(text)
        text, self._held = text[:cut], text[cut:]
        untagged, *pieces = tag.split(text) if tag else [text]
        self._deliver(untagged)
        for rank, piece in zip(pieces[::2], pieces[1::2]):
            self._rank = int(rank)
            self._deliver(piece)

    def _deliver(self, text: bytes) -> None:
        if text and self._rank is not None:
            line, end, text = text.partition(b"\n")
            self._relay.feed(self._rank, self._stream, line + end)
            self._rank = None if end else self._rank
        if text:
            self._relay.feed_unlabelled(self._stream, text)


class _Attendant:
    def __init__(
        self, process: subprocess.Popen[bytes], invocation: Invocation, relay: Relay,
        signals: Signals,
    ) -> None:  # fmt: skip
        assert process.stdout and process.stderr
        self._process, self._relay, self._signals = process, relay, signals
        self._streams = {
            pipe.fileno(): _Untagger(stream, invocation, relay)
            for stream, pipe in enumerate([process.stdout, process.stderr], 1)
        }
        self._typed = b""  # which the launcher has yet to take
        self._has_lost_reader = False
        if process.stdin:
            os.set_blocking(process.stdin.fileno(), False)

    def attend(self) -> None:
        while self._process.poll() is None:
            if self._relay.is_full():
                time.sleep(POLL_SECONDS)
            else:
                self._relay_output(POLL_SECONDS)
            self._relay_typing()
            self._pass_signals_on()
        self._relay_output(0)
        for untagger in self._streams.values():
            untagger.feed(b"")
        self._relay.end_lines()
        while not (self._relay.is_drained() or self._signals.repeated):
            time.sleep(POLL_SECONDS / 10)
            self._pass_signals_on()

    def _relay_output(self, seconds: float) -> None:
        ready = _readable(list(self._streams), seconds)
        for descriptor, untagger in list(self._streams.items()):
            data = os.read(descriptor, PIPE_BYTES) if descriptor in ready else b""
            if data or descriptor in ready or not ready:
                untagger.feed(data)
            if descriptor in ready and not data:
                del self._streams[descriptor]
        self._relay.release(BUSY_HOLD_SECONDS if ready else HOLD_SECONDS)

    def _relay_typing(self) -> None:
        """Open MPI reads only its own terminal. In the background, typing is for the shell."""
        pipe = self._process.stdin
        if pipe is None or pipe.closed:
            return
        with suppress(OSError):
            if not self._typed and _is_in_foreground() and _readable([0], 0):
                self._typed = os.read(0, PIPE_BYTES)
                if not self._typed:
                    pipe.close()
            if self._typed:
                self._typed = self._typed[os.write(pipe.fileno(), self._typed) :]

    def _pass_signals_on(self) -> None:
        while number := self._signals.take():
            if number == signal.SIGTSTP:
                self._suspend()
            else:
                self._process.send_signal(number)
        if self._signals.ending:
            self._relay.lose_patience()
        if self._signals.repeated:
            self._process.kill()
        if self._relay.is_broken() and not self._has_lost_reader:
            self._has_lost_reader = True
            self._process.terminate()

    def _suspend(self) -> None:
        """Ranks on other hosts go on until they need one of these."""
        stopped = []
        with suppress(psutil.Error):
            # Not the launcher's own helpers, which must end the ranks if this process is killed.
            everyone = psutil.Process(self._process.pid).children(recursive=True)
            stopped = [process for process in everyone if not _HELPERS.match(process.name())]
        for process in stopped:
            with suppress(psutil.Error):
                process.suspend()
        self._signals.suspend()
        for process in stopped:
            with suppress(psutil.Error):
                process.resume()


def _is_in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # the terminal is not this session's, so it has no background either
        return True


def _readable(descriptors: list[int], seconds: float) -> set[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(seconds * 1000)}
