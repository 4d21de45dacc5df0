"""LSF and Kubeflow's MPI Operator, as their documents describe them. Neither of them runs here."""

import sys
from unittest import mock

import pytest

from hvdbind.runner import environment
from hvdbind.runner.hosts import decode_hosts
from hvdbind.runner.options import make_plan, parse

LSF = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "a 4 b 2 "}
TWO_GPUS = {**LSF, "CUDA_VISIBLE_DEVICES": "2,3"}
HOROVODRUN = [sys.executable, "-m", "hvdbind", "--as-horovod", "-m", "horovod.runner.launch"]


def planned(variables, *flags, as_horovodrun=True):
    """No name is looked up, and none of these hosts is reached."""
    with mock.patch.dict("os.environ", variables), mock.patch("socket.getaddrinfo") as resolving:
        resolving.side_effect = OSError
        plan = make_plan(parse([*flags, "--engine", "horovod", "true"]), as_horovodrun)
    return plan.size, ",".join(map(str, plan.hosts))


@pytest.mark.parametrize(
    ("variables", "flags", "expected"),
    [
        (LSF, [], (6, "a:4,b:2")),
        (LSF, ["-np", "5"], (5, "a:4,b:2")),
        (LSF, ["-np", "1", "-H", "c:1"], (1, "c:1")),
        ({"LSB_HOSTS": "a a b"}, [], (3, "a:2,b:1")),
        (TWO_GPUS, [], (4, "a:2,b:2")),
        (TWO_GPUS, ["-np", "3"], (3, "a:2,b:2")),
        (TWO_GPUS, ["-np", "6"], (6, "a:4,b:2")),
        (
            {**TWO_GPUS, "LSB_EFFECTIVE_RSRCREQ": "rusage[ngpus_physical=0.50/task]"},
            [],
            (3, "a:2,b:1"),
        ),
        ({**LSF, "CUDA_VISIBLE_DEVICES": "NoDevFiles"}, [], (6, "a:4,b:2")),
    ],
)
def test_horovodrun_takes_the_allocation(variables, flags, expected):
    assert planned(variables, *flags) == expected


def test_hvdrun_takes_it_only_without_a_size():
    assert planned(LSF, as_horovodrun=False) == (6, "a:4,b:2")
    assert planned(LSF, "-np", "3", as_horovodrun=False) == (3, "localhost:3")


def test_the_host_file_of_lsf_and_a_variable_that_is_wrong(tmp_path):
    (path := tmp_path / "hosts").write_text("a\na\nb\n")
    assert planned({"LSB_DJOB_HOSTFILE": str(path)}) == (3, "a:2,b:1")
    with pytest.raises(ValueError, match="must alternate hosts and their slots"):
        planned({"LSB_MCPU_HOSTS": "a 4 b"})


def test_the_first_hosts_cards_are_not_told_to_the_others():
    assert "CUDA_VISIBLE_DEVICES" not in environment.for_other_hosts(TWO_GPUS)


def test_a_job_in_an_allocation(programs):
    source = "import horovod.numpy as hvd; hvd.init(); print('size', hvd.size())"
    command = [*HOROVODRUN, "--gloo", *programs.script(source)]
    assert programs.run(command, LSB_MCPU_HOSTS="localhost 3").stdout.count("size 3") == 3


@pytest.mark.parametrize("entry", ["{} slots=2", "{}:2"], ids=["Open MPI", "Intel MPI"])
def test_kubeflows_host_files(entry):
    names = [f"mnist-worker-{number}.mnist.default.svc" for number in range(2)]
    text = "".join(f"{entry.format(name)}\n" for name in names)
    assert decode_hosts(text.encode()) == [(name, 2) for name in names]
