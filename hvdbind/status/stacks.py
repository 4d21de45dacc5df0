"""Python's stacks, from the text that faulthandler writes."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_THREAD = re.compile(r"^(?:Current t|T)hread 0x0*([0-9a-f]+).*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?\?\?) in (.*)$', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")
_OF_A_LIBRARY = re.compile(r"/(site-packages|dist-packages|lib(64)?/python3[^/]*)/|^<frozen ")
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAIN = "MainThread"


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f'File "{self.file}", line {self.line}, in {self.function}'

    @property
    def is_ours(self) -> bool:
        return self.file.startswith(_OUR_FOLDER)


class Stack(NamedTuple):
    thread: str
    frames: Sequence[Frame]  # the innermost comes last

    @property
    def is_ours(self) -> bool:
        """A thread that has started since the last names were posted is known by its code."""
        others = (frame for frame in self.frames if not frame.file.endswith("/threading.py"))
        first = next(others, None)
        is_started_by_us = self.thread != _MAIN and first is not None and first.is_ours
        return self.thread.startswith("hvdbind") or is_started_by_us


def parse(text: bytes, names: Mapping[str, str]) -> list[Stack]:
    """The main thread comes first."""
    _, *parts = _THREAD.split(text.decode("ascii", errors="replace"))
    stacks = []
    for thread, body in zip(parts[::2], parts[1::2]):
        frames = [
            Frame(_unescape(file), int(line.replace("???", "0")), _unescape(function))
            for file, line, function in reversed(_FRAME.findall(body))
        ]
        while len(frames) > 1 and frames[0].function in ("_bootstrap", "_bootstrap_inner"):
            del frames[0]  # how every thread begins
        if frames and frames[0].function != "_dump_stacks":
            stacks.append(Stack(names.get(thread, "a new thread"), frames))
    return sorted(stacks, key=lambda stack: (stack.thread != _MAIN, stack.thread))


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda code: chr(int(code[1][1:], 16)), text)


def of_the_program(stacks: Sequence[Stack]) -> Stack | None:
    """The main thread's, unless that has ended and only waits for the others."""
    theirs = [stack for stack in stacks if not stack.is_ours]
    return next((s for s in theirs if s.frames[0].function != "_shutdown"), None)


def site_of(stack: Stack) -> Frame:
    """The innermost frame of the program's own code, or else of a library's."""
    foreign = [frame for frame in stack.frames if not frame.is_ours] or stack.frames
    return ([frame for frame in foreign if not _OF_A_LIBRARY.search(frame.file)] or foreign)[-1]
