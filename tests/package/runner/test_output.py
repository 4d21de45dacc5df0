"""The ranks' output, whatever its reader and the disk do."""

import os
import select
import time

import pytest

from harness.programs import HVDRUN
from hvdbind.runner.output import FULL_BYTES, HOLD_SECONDS, Relay

NON_BLOCKING = "import os, sys; os.set_blocking(1, False); os.execv(sys.argv[1], sys.argv[1:])"


def test_lines_are_whole_and_progress_bars_stay_on_theirs(programs):
    ran = programs.job(
        2,
        """
        import os, sys, time
        rank = os.environ["HOROVOD_RANK"]
        for number in range(300):
            os.write(1, (rank * 999 + "\\n").encode())
        for percent in [0, 50, 100] if rank == "0" else []:
            sys.stderr.write(f"\\r{percent}%")
            time.sleep(0.15)
        """,
    )
    expected = [f"[{rank}]<stdout>:{rank * 999}" for rank in "01" for _ in range(300)]
    assert sorted(ran.stdout.splitlines()) == expected
    assert ran.stderr == "\r[0]<stderr>:0%\r[0]<stderr>:50%\r[0]<stderr>:100%\n"


def test_a_long_command_and_much_output_for_a_late_reader_of_a_non_blocking_pipe(programs):
    command = [*HVDRUN, "-np", "16", "sh", "-c", "seq 5000", "x" * 30_000]
    job = programs.start([*programs.script(NON_BLOCKING), *command])
    assert select.select([job.stdout], [], [], 60)[0]
    time.sleep(0.2)
    expected = [f"[{rank}]<stdout>:{n}" for rank in range(16) for n in range(1, 5001)]
    assert sorted(programs.finish(job).stdout.splitlines()) == sorted(expected)


def test_a_line_stays_whole_while_the_ranks_wait_for_the_reader():
    reading, writing = os.pipe()
    relay = Relay(2, None, False, (writing, writing))
    relay.feed(0, 1, b"x" * 2 * FULL_BYTES + b"\n")
    relay.feed(1, 1, b"one ")
    time.sleep(2 * HOLD_SECONDS)
    relay.release()
    relay.feed(0, 1, b"between\n")
    relay.feed(1, 1, b"line\n")
    with open(reading, "rb") as pipe:
        _, *lines = (pipe.readline() for _ in range(3))
    relay.close()
    os.close(writing)
    assert lines == [b"[0]<stdout>:between\n", b"[1]<stdout>:one line\n"]


def test_the_job_ends_when_its_reader_does(programs):
    job = programs.start([*HVDRUN, "-np", "2", "yes", "y" * 999])
    job.stdout.readline()
    job.stdout.close()
    assert job.wait(60) == 1 and b"Broken pipe" in job.stderr.read()


@pytest.mark.parametrize(
    ("before", "meanwhile", "warning"),
    [
        ("mkdir -p logs/rank.0; ln -s /dev/full logs/rank.0/stdout", "", "No space left on device"),
        ("touch logs", "", "cannot write logs/rank.0/stdout"),
        ("", "rm -r logs", "logs/rank.0/stdout has vanished"),
        ("exec > /dev/full", "", "cannot write the ranks' output: No space left on device"),
    ],
    ids=["full", "no folder", "cleaned", "full stdout"],
)
def test_output_that_cannot_be_written_costs_one_warning(programs, before, meanwhile, warning):
    rank = f"{meanwhile}\necho one; sleep 0.05; echo two; touch saved"
    command = [*HVDRUN, "-np", "1", "--output-filename", "logs", "sh", "-c", rank]
    ran = programs.run(["sh", "-c", f'{before}\nexec "$@"', "sh", *command])
    assert ran.stderr.count("\n") == 1 and warning in ran.stderr
    assert (programs.folder / "saved").exists()
