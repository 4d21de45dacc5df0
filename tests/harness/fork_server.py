"""Runs Python programs in forks of a process that has imported their framework: DOOR MODULE...

An import takes seconds on each rank, and a fork takes milliseconds. The launcher starts
`fork_client.py` in place of Python. A fork of this server then takes that process's descriptors,
namespaces, folder, variables and arguments. hvdbind itself is never imported here.
"""

import ctypes
import fcntl
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import types
from contextlib import suppress
from pathlib import Path

from harness.importing import import_quickly

POLL_SECONDS = 0.02
SPARE_DESCRIPTORS = 200  # and above, where none of a client's is


def await_client(door):
    """Returns in a new fork for each client. The server itself ends with its input."""
    programs = {}  # the process of each client, which is reaped last so that its id stays taken
    while True:
        ready = select.select([sys.stdin, door, *programs], [], [], POLL_SECONDS)[0]
        if sys.stdin in ready:
            for program in programs.values():
                end(program)
            os._exit(0)
        for client, program in list(programs.items()):
            if client not in ready:
                report_status(client, program)
            elif number := next_signal(client):
                os.kill(program, number)
            else:
                end(programs.pop(client))
                client.close()
        if door in ready:
            client, _ = door.accept()
            request, descriptors, *_ = socket.recv_fds(client, 1 << 18, SPARE_DESCRIPTORS)
            if not (program := os.fork()):
                for each in (door, client, *programs):
                    each.close()
                return request, descriptors
            programs[client] = program
            for descriptor in descriptors:
                os.close(descriptor)


def next_signal(client):
    """None once the client has ended."""
    with suppress(ConnectionError):
        return next(iter(client.recv(1)), None)


def report_status(client, program):
    if ended := os.waitid(os.P_PID, program, os.WEXITED | os.WNOWAIT | os.WNOHANG):
        status = ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1)
        with suppress(ConnectionError, BlockingIOError):
            client.send(b"%d" % status, socket.MSG_DONTWAIT)


def end(program):
    os.kill(program, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(program, signal.SIGKILL)
    os.waitpid(program, 0)


def take_descriptors(received, numbers):
    spares = [fcntl.fcntl(each, fcntl.F_DUPFD, SPARE_DESCRIPTORS) for each in received]
    for descriptor in [0, 1, 2, *received]:
        os.close(descriptor)
    for spare, number in zip(spares, numbers):
        os.dup2(spare, number)
        os.close(spare)


def enter_namespaces(pid):
    for kind in ("net", "uts", "mnt"):
        theirs = f"/proc/{pid}/ns/{kind}"
        if not os.path.samefile(theirs, f"/proc/self/ns/{kind}"):
            with open(theirs) as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0, f"cannot enter {theirs}"


def take_variables(variables):
    def folders():
        return list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))

    installed = [folder for folder in sys.path[1:] if folder not in folders()]
    os.environ.clear()
    os.environ.update(variables)
    sys.path[1:] = folders() + installed
    importlib.invalidate_caches()
    if os.environ.get("PYTHONUNBUFFERED"):
        sys.stdout.reconfigure(line_buffering=True)


def run_startup_hook():
    """That of --as-torch, which a new Python would have found on its path."""
    if os.environ.get("HVDBIND_AS_TORCH"):
        sys.modules.pop("sitecustomize", None)
        with suppress(ModuleNotFoundError):
            importlib.import_module("sitecustomize")


def draw_new_seeds():
    """Or every rank would start from the same weights, and a missing broadcast would not show."""
    sys.modules["numpy"].random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def run(arguments):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv, sys.path[0] = arguments[1:], os.getcwd()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv, sys.path[0] = ["-c", *arguments[2:]], ""
        exec(arguments[1], vars(main))
    else:
        script = Path(arguments[0]).absolute()
        sys.argv, sys.path[0], main.__file__ = arguments, str(script.parent), str(script)
        exec(compile(script.read_bytes(), script, "exec"), vars(main))


def serve(path, *modules):
    import_quickly("numpy.random", "pytest", *modules)
    assert len(os.listdir("/proc/self/task")) == 1, "An import started a thread, which forks lack."
    door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    door.bind(path)
    door.listen()
    print("ready", flush=True)

    request, received = await_client(door)
    pid, numbers, folder, variables, arguments = marshal.loads(request)
    os.setsid()
    take_descriptors(received, numbers)
    enter_namespaces(pid)
    os.chdir(folder)
    take_variables(variables)
    draw_new_seeds()
    run_startup_hook()
    run(list(arguments))


if __name__ == "__main__":
    serve(*sys.argv[1:])
