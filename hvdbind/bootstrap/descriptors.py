"""Keeps our files and sockets off the descriptors of standard input, output and error."""

import os


def fill_standard_descriptors() -> None:
    """Opens the null device on those that are closed. Call it before opening anything that lasts.

    A new file takes the lowest free number. If that were 2, a library's next warning would be
    written into the job's shared memory, or into a connection.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)  # so that children are safe too
    os.close(descriptor)
