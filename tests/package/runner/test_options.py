"""hvdrun's flags, and the files that users write for it."""

import re
import shlex
import socket
import sys

import pytest

from harness.programs import HVDRUN
from hvdbind.runner.hosts import decode_hosts, parse_hosts

INIT = [sys.executable, "-c", "import hvdbind.numpy as hvd; hvd.init()"]
CONFIG = """\ufeff# as horovodrun reads it\r
params:\r
    fusion_threshold_mb: &size 32   \r
    cache_capacity: *size\r
    hierarchical_allreduce: false\r
\r
autotune:\r
    enabled: true\r
stall_check:\r
    enabled: true\r
    warning_time_seconds: 120\r
logging:\r
    level: INFO\r
    hide_timestamp: true\r
"""


def variables(programs, *flags):
    lines = programs.run([*HVDRUN, "-np", "1", *flags, "env"]).stdout.splitlines()
    return dict(line.partition(":")[2].partition("=")[::2] for line in lines)


def test_hosts_as_people_write_them():
    text = "a:2, b : 3\r\n\n c  slots=4 # four\nd\n\ta slots = 1 max_slots=9"
    assert parse_hosts(text) == [("a", 3), ("b", 3), ("c", 4), ("d", 1)]


def test_ipv6_addresses():
    hosts = parse_hosts(
        "[fd00::1]:2,FD00:0::1 slots=3\nme@[fd00::2] : 4\nfd00::2:4\n[fe80::1%eth0]"
    )
    assert hosts == [("fd00::1", 5), ("me@fd00::2", 4), ("fd00::2:4", 1), ("fe80::1%eth0", 1)]
    assert parse_hosts(",".join(map(str, hosts))) == hosts


@pytest.mark.parametrize(
    ("hosts", "name"),
    [
        ("", "localhost"),
        ("-H [::1]:1", "::1"),
        ("-H {own}:1", "{own}"),
        ("-H localhost:1,[2001:db8::2]:0", "{own}"),
        ("--host-discovery-script 'echo localhost'", "{own}"),
        ("--host-discovery-script 'echo {own}'", "{own}"),
    ],
)
def test_the_name_of_the_host_is_one_that_peers_can_use(programs, hosts, name):
    own = socket.gethostname()
    source = f"{INIT[-1]}; import os; print(os.environ['HOROVOD_HOSTNAME'])"
    flags = shlex.split(hosts.format(own=own))
    ran = programs.run([*HVDRUN, "-np", "1", *flags, sys.executable, "-c", source])
    assert ran.stdout == f"[0]<stdout>:{name.format(own=own)}\n"


@pytest.mark.parametrize(
    "entry", ["a slots=many", "-oProxyCommand=x:1", "a;b", "a:1:2", "[a]:1", "-o::1", "[fd00::1"]
)
def test_a_host_that_cannot_be_read_is_quoted(entry):
    with pytest.raises(ValueError, match=re.escape(repr(entry))):
        parse_hosts(f"good:1\n{entry}")


def test_a_host_file_with_a_line_for_each_core_of_a_large_cluster():
    text = "".join(f"node{number:05}\n" * 64 for number in range(5000))
    assert decode_hosts(text.encode()) == [(f"node{number:05}", 64) for number in range(5000)]


def test_flags_become_horovods_variables(programs):
    flags = "--fusion-threshold-mb 0.5 --no-stall-check --cycle-time-ms=2.5 --log-level debug"
    expected = {
        "HOROVOD_FUSION_THRESHOLD": "524288",
        "HOROVOD_STALL_CHECK_DISABLE": "1",
        "HOROVOD_CYCLE_TIME": "2.5",
        "HOROVOD_LOG_LEVEL": "DEBUG",
    }
    assert variables(programs, *flags.split(), "--disable-cache").items() >= expected.items()


def test_a_config_file_gives_way_to_the_command_line(programs):
    (programs.folder / "config.yaml").write_bytes(CONFIG.encode())
    expected = {
        "HOROVOD_FUSION_THRESHOLD": str(32 << 20),
        "HOROVOD_HIERARCHICAL_ALLREDUCE": "0",
        "HOROVOD_CACHE_CAPACITY": "32",
        "HOROVOD_AUTOTUNE": "1",
        "HOROVOD_STALL_CHECK_TIME_SECONDS": "120",
        "HOROVOD_LOG_LEVEL": "ERROR",
    }
    found = variables(programs, "--log-level", "ERROR", "--config-file", "config.yaml")
    assert found.items() >= expected.items()


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        ("--config-file", "params: [", "in file:"),
        ("--config-file", "params:\n  fusion_threshold_mb: lots", "not 'lots'"),
        ("--config-file", "logging: {level: !!bool maybe}", "in file:"),
        ("--config-file", "parameters: {}", "'parameters' is not one of"),
        ("--hostfile", "# none yet", "an empty list of hosts"),
        ("--hostfile", "localhost slots=1", "2 ranks need more than the 1 slots of localhost:1"),
    ],
)
def test_bad_files(programs, flags, content, message):
    (programs.folder / "file").write_text(content)
    assert message in programs.run([*HVDRUN, "-np", "2", flags, "file", "true"], None).stderr


def doubling(first, later):
    """Forty anchors, of which each holds the one before it twice."""
    lines = (f"a{n + 1}: &a{n + 1} " + later.replace("#", f"*a{n}") for n in range(40))
    return "\n".join([f"a0: &a0 {first}", *lines])


PAST_A_LIMIT = {
    "nesting": ("--config-file file", "[" * 50_000, "limit of 20 levels"),
    "aliases": ("--config-file file", doubling("[x]", "[#, #]"), "limit of 2,000 values"),
    "merges": ("--config-file file", doubling("{x: 1}", "{<<: [#, #]}"), "limit of 2,000 values"),
    "number": ("--config-file file", "params: 1" + ":1" * 50_000, "limit of 4,096 characters"),
    "config": ("--config-file /dev/zero", "", "limit of 128 KiB"),
    "host file": ("--hostfile /dev/zero", "", "limit of 4 MiB"),
    "script": ("--host-discovery-script yes", "", "limit of 4 MiB"),
    "slots": ("-H localhost:4000000000", "", "limit of 10,000 for one host"),
    "hosts": ("--hostfile file", "".join(f"h{n}\n" for n in range(50_001)), "limit of 50,000"),
    "total": ("--hostfile file", "".join(f"h{n}:9999\n" for n in range(101)), "limit of 1,000,000"),
    "ranks": ("--min-np 1 --max-np 4000000000", "", "limit of 1,000,000"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_what_is_past_a_limit_is_refused(programs, case):
    flags, content, message = PAST_A_LIMIT[case]
    (programs.folder / "file").write_text(content)
    little_time = ["prlimit", "--cpu=5"]
    ran = programs.run([*little_time, *HVDRUN, "-np", "2", *flags.split(), "true"], None)
    assert message in ran.stderr and "Traceback" not in ran.stderr


def test_the_log_level_is_honoured(programs):
    ran = programs.run([*HVDRUN, "-np", "2", "--log-level", "INFO", *INIT])
    assert "rank 1 of 2, on the shm engine" in ran.stderr


def test_a_flag_that_means_nothing_here_is_mentioned(programs):
    flags = ["-np", "1", "--max-np", "2", "--mpi-args=-x A"]
    said = programs.run([*HVDRUN, *flags, "true"]).stderr
    assert "--max-np has no effect here. It needs --min-np" in said and "It needs --mpi." in said
    assert not programs.run(
        [*HVDRUN, *flags[:-1], "--min-np", "1", "--grace-period=1", *INIT]
    ).stderr


def test_horovods_variable_limits_the_wait_for_slots(programs):
    command = [*HVDRUN, "-np", "2", "--host-discovery-script", "echo localhost", "true"]
    assert "after 0.1 s" in programs.run(command, 1, HOROVOD_ELASTIC_TIMEOUT="0.1").stderr
    said = programs.run(command, 1, HOROVOD_ELASTIC_TIMEOUT="soon").stderr
    assert "HOROVOD_ELASTIC_TIMEOUT: expected a number" in said
