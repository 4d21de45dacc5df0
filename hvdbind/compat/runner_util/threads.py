"""`horovod.runner.util.threads`"""

from __future__ import annotations

import threading
from contextlib import suppress
from typing import Any, Callable


def in_thread(
    target: Callable[..., Any],
    args: tuple[Any, ...] = (),
    name: str | None = None,
    daemon: bool = True,
    silent: bool = False,
) -> threading.Thread:
    """Starts a thread and returns it. `silent` hides its exception."""
    if not isinstance(args, tuple):
        raise ValueError(f"args must be a tuple, not {args!r}. For one argument, write (arg,).")

    def work() -> None:
        with suppress(*[Exception] * silent):
            target(*args)

    thread = threading.Thread(target=work, name=name, daemon=daemon)
    thread.start()
    return thread
