"""Lets a rank meet the stall limits in a moment. No other test code knows the engine's clock."""

from contextlib import contextmanager

from hvdbind.bootstrap import stall_clock


@contextmanager
def hurrying():
    """The default limit of 60 s passes in 0.6 s."""
    stall_clock.set_speed(100)
    try:
        yield
    finally:
        stall_clock.set_speed(1)
