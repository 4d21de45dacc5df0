"""The program behind `make gpu`. The suite `gpu` rehearses its real checks."""

import sys

import pytest

import check_gpu
from check_gpu import Check
from harness.programs import TESTS

pytestmark = pytest.mark.native


def test_it_fails_without_a_card_or_the_switch(programs):
    command = [sys.executable, TESTS / "check_gpu.py", "out"]
    ran = programs.run(command, status=1, REHEARSAL="", CUDA_VISIBLE_DEVICES="")
    assert "finds no CUDA card" in ran.stderr and not (programs.folder / "out").exists()


def test_it_goes_on_after_failures_and_reports_each(tmp_path, monkeypatch):
    def counting(calls):
        return ["-c", f"import os; print({calls}, file=open(os.environ['NCCL_CALLS_FILE'], 'a'))"]

    monkeypatch.setattr(check_gpu, "REHEARSING", True)
    monkeypatch.setattr(check_gpu, "CHECK_SECONDS", 3)
    checks = [
        Check("raises", ["-c", "raise ValueError('the cause')"]),
        Check("hangs", ["-c", "import time; time.sleep(99)"]),
        Check("falls back", counting(0), needs_nccl=True),
        Check("works", counting(7), needs_nccl=True),
    ]
    assert check_gpu.main(tmp_path, checks) == 1
    report = (tmp_path / "report.md").read_text()
    assert "REHEARSAL" in report.splitlines()[0]
    assert "| raises | FAILED: exit status 1 |" in report and "ValueError: the cause" in report
    assert "| hangs | FAILED: stopped after 3 s |" in report
    assert "| falls back | FAILED: no op went over NCCL | staged |" in report
    assert "| works | passed | NCCL, 7 calls |" in report
