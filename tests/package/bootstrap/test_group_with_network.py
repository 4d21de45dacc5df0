"""What may befall the start of a job across hosts. These hosts have only IPv6 addresses."""

import sys

import pytest

from harness.network import Network, obstacle
from harness.programs import HVDRUN, START, require

SCENARIOS = [
    "closed_descriptors",
    "again_after_a_timeout",
    "again_after_a_timeout_on_one_rank",
    "two_jobs_with_one_port",
    "different_versions",
    "different_settings",
    "settings_that_may_differ",
    "an_unsigned_pickle",
    "the_store_keeps_no_secret",
    "a_place_is_given_once",
    "a_rank_keeps_its_own_secret",
]
ANY_INTERFACE = ["env", "-u", "GLOO_SOCKET_IFNAME"]


@pytest.fixture(scope="module")
def ipv6(tmp_path_factory):
    require(obstacle())
    with Network(tmp_path_factory.mktemp("ipv6"), 2, only_ipv6=True) as hosts:
        yield hosts


def test_ranks_started_by_hand(programs, ipv6):
    """In one program, which imports torch once. It prints each scenario's name as it begins."""
    pids = " ".join(str(ipv6.sshds[host].pid) for host in ipv6.hosts)
    program = [sys.executable, "-m", "harness.by_hand", *SCENARIOS]
    programs.run([*ipv6.on("alpha"), *ANY_INTERFACE, *program], HOST_PIDS=pids)


def test_under_hvdrun_the_job_forms_after_an_init_that_timed_out(programs, ipv6):
    source = """
from harness.second_init import init_after_a_timeout
init_after_a_timeout(1, "SHUTDOWN_TIME_SECONDS")
assert (hvd.allreduce(np.full(100_000, hvd.rank() + 1), op=hvd.Sum) == 3).all()
assert hvd.cross_size() == 2
"""
    hvdrun = [*HVDRUN, *ipv6.ssh_flags, "-np", "2", "-H", "alpha,beta"]
    programs.run([*ipv6.on("alpha"), *ANY_INTERFACE, *hvdrun, *programs.script(START + source)])
