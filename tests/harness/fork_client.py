"""Stands in for `python`, and has a fork server run the program. See `fork_server.py`.

A launcher takes this process for the rank. So it passes on its signals, and ends as the rank does.
It runs without site-packages, and imports little, so that it starts in a few milliseconds.
"""

import marshal
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def open_descriptors():
    listed = map(int, os.listdir("/proc/self/fd"))
    return [number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")]


def end_as(status):
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def main(door, python, *arguments):
    has_options = arguments[0].startswith("-") and arguments[0] not in ("-m", "-c")
    if has_options or os.environ.get("HOROVOD_RANK", "") == os.environ.get("FRESH_RANK"):
        os.execv(python, [python, *arguments])
    descriptors = open_descriptors()
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(door)
    request = os.getpid(), descriptors, os.getcwd(), dict(os.environ), arguments
    socket.send_fds(server, [marshal.dumps(request)], descriptors)
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    end_as(int(server.recv(16)))


if __name__ == "__main__":
    main(*sys.argv[1:])
