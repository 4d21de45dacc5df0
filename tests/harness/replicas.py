"""For tests of the replica check, and of the check for values that are not finite."""

import logging
import os
import socket
from contextlib import contextmanager
from unittest import mock


@contextmanager
def checking(mode, variable="HVDBIND_CHECK_REPLICAS"):
    """Sets the mode for the optimizers that are made inside. Gives what this rank logs."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("hvdbind").addHandler(handler)
    try:
        with mock.patch.dict(os.environ, {variable: mode}):
            yield messages
    finally:
        logging.getLogger("hvdbind").removeHandler(handler)


def checking_finite(mode):
    return checking(mode, "HVDBIND_CHECK_FINITE")


def blame(hvd, name):
    """How a message names that gradient of the last rank's."""
    host = hvd.allgather_object(socket.gethostname())[-1]
    return f"A gradient is not finite: that of {name!r}, on rank {hvd.size() - 1} (host {host})"


def all_logged(hvd, messages):
    return [text for own in hvd.allgather_object(messages) for text in own]
