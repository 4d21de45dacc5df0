"""Ends a wait with a signal handler's exception, while the peers are held back."""

import signal
import time
from contextlib import contextmanager

import numpy as np

from harness.inputs import await_poll
from hvdbind.common import HorovodInternalError

TICK = 0.004


class Interrupt(BaseException):
    """Like KeyboardInterrupt, it passes through `except Exception`."""


@contextmanager
def interrupted(idle_ticks=4):
    """Interrupts its body once that is waiting, and checks that the exception comes out.

    A plain timer could fire on a busy machine before the op is submitted. So the handler lets
    several ticks pass in which the thread has been idle.
    """
    worked = time.thread_time()

    def on_tick(*_):
        nonlocal idle_ticks, worked
        before, worked = worked, time.thread_time()
        idle_ticks -= worked - before < TICK / 2
        if not idle_ticks:
            raise Interrupt
        signal.setitimer(signal.ITIMER_REAL, TICK)

    earlier = signal.signal(signal.SIGALRM, on_tick)
    signal.setitimer(signal.ITIMER_REAL, TICK)
    try:
        yield
    except Interrupt:
        return
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    raise AssertionError("The call ended without its peers.")


def meet(hvd, fw, **options):
    """A barrier that takes no number from the unnamed ops, and is never seen as a deadlock."""
    handle = hvd.allreduce_async(fw.tensor(np.ones(1)), name="meeting", **options)
    await_poll(hvd, handle)
    hvd.synchronize(handle)


@contextmanager
def unless_abandoned_by(rank):
    """For the peer of an interrupted op, which gets the right result or this error."""
    try:
        yield
    except HorovodInternalError as error:
        if "was interrupted" not in str(error):
            raise
        assert f"rank {rank}" in str(error), error
