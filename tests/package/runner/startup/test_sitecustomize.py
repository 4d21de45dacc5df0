"""The hook of --as-torch, in Pythons that do not get as far as a real torch."""

import os
import sys

import pytest

from harness.programs import HVDRUN, environment

AS_TORCH = [*HVDRUN, "-np", "1", "--as-torch"]


def with_folder(programs):
    return os.pathsep.join([str(programs.folder), environment()["PYTHONPATH"]])


@pytest.mark.parametrize("is_assigned", [False, True])
def test_it_loads_nothing_and_the_users_own_still_runs(programs, is_assigned):
    programs.script("WHOSE = 'mine'", "sitecustomize.py")
    show = "import sys, sitecustomize; print(sitecustomize.WHOSE, sorted(sys.modules), sys.path)"
    command, path = [sys.executable, "-c", show], with_folder(programs)
    expected = programs.run(command, PYTHONPATH=path).stdout
    if is_assigned:
        ran = programs.run([*AS_TORCH, f"PYTHONPATH={path}", *command])
    else:
        ran = programs.run([*AS_TORCH, *command], PYTHONPATH=path)
    assert ran.stdout == f"[0]<stdout>:{expected}"
    assert "--as-torch had no effect" in ran.stderr


def test_a_backend_that_does_not_load_ends_the_program(programs):
    programs.script("__version__ = '1.0'", "torch.py")
    source = """
        import importlib.util
        print("found", bool(importlib.util.find_spec("torch")))
        try:
            import torch
        except Exception:
            pass
        """
    ran = programs.run([*AS_TORCH, *programs.script(source)], status=1)
    assert "found True" in ran.stdout
    assert "cannot import hvdbind.torch.distributed" in ran.stderr
