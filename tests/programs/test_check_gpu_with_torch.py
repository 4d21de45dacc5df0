"""The program behind `make gpu`. The suite `gpu` rehearses its real checks."""

import shutil
import sys

import pytest

import check_gpu
from check_gpu import Check
from harness import gpu_kit
from harness.programs import TESTS

pytestmark = pytest.mark.native


def test_it_fails_without_a_card_or_the_switch(programs):
    command = [sys.executable, TESTS / "check_gpu.py", "out"]
    ran = programs.run(command, status=1, REHEARSAL="", CUDA_VISIBLE_DEVICES="")
    assert "finds no CUDA card" in ran.stderr and not (programs.folder / "out").exists()


@pytest.mark.preloaded(None)
def test_it_names_the_packages_that_a_bare_python_lacks(programs, tmp_path):
    (tmp_path / "torch.py").touch()
    (tmp_path / "numpy.py").touch()
    shutil.copytree(TESTS / "harness", tmp_path / "tests" / "harness")
    command = [sys.executable, "-S", shutil.copy(TESTS / "check_gpu.py", tmp_path / "tests"), "out"]
    lacks = "This Python lacks {}psutil, PyYAML, pytest. Run `python3 tests/harness/gpu_kit.py"
    ran = programs.run(command, status=1, PYTHONPATH=str(tmp_path))
    assert lacks.format("cloudpickle, ") in ran.stderr
    kit = tmp_path / gpu_kit.folder_for(gpu_kit.THIS_PYTHON).relative_to(gpu_kit.ROOT)
    (kit / "cloudpickle").mkdir(parents=True)
    assert lacks.format("") in programs.run(command, status=1, PYTHONPATH=str(tmp_path)).stderr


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
        Check("has no core", ["-c", "import no_core"], is_vital=True),
        Check("needs the core", counting(7)),
    ]
    assert check_gpu.main(tmp_path, checks) == 1
    report = (tmp_path / "report.md").read_text()
    assert "REHEARSAL" in report.splitlines()[0]
    assert "| raises | FAILED: exit status 1 |" in report and "ValueError: the cause" in report
    assert "| hangs | FAILED: stopped after 3 s |" in report
    assert "| falls back | FAILED: no op went over NCCL | staged |" in report
    assert "| works | passed | NCCL, 7 calls |" in report
    assert "5 of 6 checks have run, and 4 failed." in report
