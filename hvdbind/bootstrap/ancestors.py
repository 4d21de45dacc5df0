"""The processes that started this one, which show how launchers nest."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

# A word of a command that gives a prompt: a shell, a Python, or a flag that names no program.
_PROMPT_WORD = re.compile(r"-?(ba|da|fi|k|t?c|z)?sh|i?python[\d.]*|-[ilqu]+|--[a-z-]+")


@cache
def environments() -> list[dict[str, str]]:
    """As each process began. The parent's is first, and they end at one that we may not read."""
    return [environment for _, environment in _lineage(os.getppid())]


@cache
def is_under_srun_prompt() -> bool:
    """Whether `srun --pty` has started a prompt, and this process is that or descends from it.

    srun starts that command for each of its tasks, but only the first gets a terminal. The others
    read no input and end, so whatever is typed at the prompt runs alone.
    """
    with suppress(OSError):
        for process, environment in _lineage(os.getpid()):
            if "SLURM_PTY_PORT" not in environment:
                break
            words = filter(None, _strings(process / "cmdline"))
            is_prompt = all(_PROMPT_WORD.fullmatch(os.path.basename(word)) for word in words)
            if is_prompt and os.readlink(process / "fd" / "0").startswith("/dev/pts/"):
                return True
    return False


def _lineage(pid: int) -> Iterator[tuple[Path, dict[str, str]]]:
    """A process and its ancestors, each as its folder in /proc and its first environment."""
    process = Path("/proc", str(pid))
    with suppress(OSError):
        while True:
            yield process, dict(each.partition("=")[::2] for each in _strings(process / "environ"))
            _state, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            process = Path("/proc", parent.decode())


def _strings(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\0")
