"""Runs Python programs in forks of a process that has imported their framework: DOOR MODULE...

An import takes seconds on each rank, and a fork takes milliseconds. The launcher starts
`fork_client.py` in place of Python. A fork of this server then takes that process's descriptors,
namespaces, folder, variables and arguments. hvdbind itself is never imported here.
"""

import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import threading
import types
from contextlib import suppress
from pathlib import Path

SPARE_DESCRIPTORS = 200  # and above, where none of a client's is


def await_client(door):
    """Returns in a new fork for each client. The server itself ends with its input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([door, sys.stdin], [], [])[0]:
        client, _ = door.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            door.close()
            return client
        client.close()
    os._exit(0)


def mediate(client, program):
    """Gives the program the client's signals and its death, and the client the program's status."""

    def pass_signals_on():
        with suppress(ConnectionError):
            while number := client.recv(1):
                os.kill(program, number[0])
        os.kill(program, signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.killpg(program, signal.SIGKILL)

    passing = threading.Thread(target=pass_signals_on)
    passing.start()
    end = os.waitid(os.P_PID, program, os.WEXITED | os.WNOWAIT)  # its id stays taken
    with suppress(ConnectionError):
        client.send(b"%d" % (end.si_status * (1 if end.si_code == os.CLD_EXITED else -1)))
    passing.join()
    os.waitpid(program, 0)
    os._exit(0)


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
    for module in ("numpy.random", "pytest", *modules):
        importlib.import_module(module)
    assert len(os.listdir("/proc/self/task")) == 1, "An import started a thread, which forks lack."
    gc.freeze()  # or each fork's collections would copy all pages of the framework
    door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    door.bind(path)
    door.listen()
    print("ready", flush=True)

    client = await_client(door)
    request, received, *_ = socket.recv_fds(client, 1 << 18, SPARE_DESCRIPTORS)
    pid, numbers, folder, variables, arguments = marshal.loads(request)
    if program := os.fork():
        for descriptor in received:
            os.close(descriptor)
        mediate(client, program)
    os.setsid()
    client.close()
    take_descriptors(received, numbers)
    enter_namespaces(pid)
    os.chdir(folder)
    take_variables(variables)
    draw_new_seeds()
    run(list(arguments))


if __name__ == "__main__":
    serve(*sys.argv[1:])
