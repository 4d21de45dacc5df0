"""A script that runs a rank under Open MPI 4 or earlier, and pads each line of its output.

That launcher reads 4 KiB at a time, puts a tag before each line, and drops whatever then exceeds
8 KiB. So of many short lines it loses a third. Padded lines are long enough to be safe, and hvdrun
takes the padding out again.

This process becomes the command, so mpiexec's signals and exit statuses work as without it. Another
process copies each stream, until the rank and its children have closed it. It uses only the
standard library, so that it starts quickly.
"""

from __future__ import annotations

import os
import signal
import sys

FILLER = b"\x16"  # ASCII's character for an idle line
_PADDED_END = FILLER * 32 + b"\n"


def _copy(stream: int) -> None:
    # The rank may still write while it handles a signal.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with open(stream, "wb") as target:
        while data := os.read(0, 1 << 16):
            target.write(data.replace(b"\n", _PADDED_END))
            target.flush()


def _divert(stream: int) -> None:
    source, sink = os.pipe()
    if child := os.fork():
        os.waitpid(child, 0)
        os.dup2(sink, stream)
        return
    try:
        if not os.fork():  # a grandchild, so that the rank has no child that it does not know
            os.dup2(source, 0)
            highest = max(map(int, os.listdir("/proc/self/fd")))
            os.closerange(3, highest + 1)  # mpiexec watches some of them for the rank's end
            _copy(stream)
    finally:
        os._exit(0)


def main(command: list[str]) -> None:
    for stream in (1, 2):
        _divert(stream)
    become(command)


def become(command: list[str]) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python has set to be ignored
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]!a}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
