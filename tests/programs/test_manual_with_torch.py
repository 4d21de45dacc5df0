"""The manual's programs, run as they are written.

A `python` block is a program if the next block is a `console` one. In that, a line that starts with
`$` is a command, and the lines below it must be in its output, with `...` for any text.
"""

import re
import shlex
from typing import NamedTuple

import pytest

from harness.programs import ROOT

pytestmark = [pytest.mark.native, pytest.mark.slow]

PAGES = sorted(
    page for page in ROOT.glob("docs/*.md") if not page.stem.startswith(("index", "reference"))
)
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


class Command(NamedTuple):
    words: list
    expected: list


class Program(NamedTuple):
    source: str
    commands: list

    @property
    def file(self):
        return next(word for word in self.commands[0].words if word.endswith(".py"))


def commands_in(console):
    entries = (entry.splitlines() for entry in re.split(r"(?m)^\$ ", console)[1:])
    return [Command(shlex.split(command), expected) for command, *expected in entries]


def programs_in(text):
    blocks = BLOCK.findall(text)
    return [
        Program(source, commands_in(console))
        for (kind, source), (next_kind, console) in zip(blocks, blocks[1:])
        if (kind, next_kind) == ("python", "console")
    ]


def check(command, ran):
    output = ran.stdout + ran.stderr
    assert command.expected, f"The page shows no output of {shlex.join(command.words)}"
    for line in command.expected:
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert re.search(f"(?m)^{pattern}$", output), f"{line!r} is not in\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_opens_with_a_program_and_all_of_its_programs_run(programs, page):
    text = page.read_text()
    assert programs_in(text.partition("\n## ")[0]), "No program comes before the first section"
    for program in programs_in(text):
        programs.script(program.source, program.file)
        for command in program.commands:
            check(command, programs.run(command.words))


def test_the_first_program_on_two_hosts(programs, network):
    text = (ROOT / "docs/getting-started.md").read_text()
    program = programs_in(text)[0]
    launcher, *arguments = shlex.split(re.search(r"(?m)^hvdrun .*-H alpha.*", text)[0])
    programs.script(program.source, program.file)
    words = [*network.on("alpha"), launcher, *network.ssh_flags, *arguments]
    check(program.commands[0], programs.run(words, GLOO_SOCKET_IFNAME=""))
