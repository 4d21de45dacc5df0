"""What may befall the start of a job on one host."""

import sys

SCENARIOS = [
    "closed_descriptors",
    "again_after_a_timeout",
    "again_after_a_timeout_on_one_rank",
    "two_jobs_with_one_port",
    "one_job_after_another_with_one_port",
    "different_versions",
    "different_settings",
    "settings_that_may_differ",
    "too_many_ranks",
]


def test_ranks_started_by_hand(programs):
    """In one program, which prints each scenario's name as it begins."""
    programs.run([sys.executable, "-m", "harness.by_hand", *SCENARIOS])
