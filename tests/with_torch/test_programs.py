"""Whole torch programs: the example, the launchers and the extension check."""

import pytest

from harness.programs import HVDRUN

SUM = """
    import torch, hvdbind.torch as hvd
    hvd.init()
    print(f"{hvd.engine_name()} {hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum)}")
    """


def test_the_digits_example(programs):
    programs.example("torch_digits.py")


@pytest.mark.horovod
@pytest.mark.parametrize(("option", "engine"), [("auto", "shm"), ("horovod", "horovod")])
def test_hvdrun_beside_horovod(programs, option, engine):
    ran = programs.run([*HVDRUN, "-np", "2", "--engine", option, *programs.script(SUM)])
    assert ran.stdout.count(f"{engine} 3") == 2


@pytest.mark.native
def test_torchrun(programs):
    torchrun = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--no-python"]
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert programs.run([*torchrun, *options, *programs.script(SUM)]).stdout.count("shm 3") == 2


@pytest.mark.native
def test_a_broken_horovod_is_named_as_such(programs):
    package = programs.folder / "horovod" / "torch"
    package.mkdir(parents=True)
    (package / "mpi_ops.py").write_text("raise OSError('undefined symbol: _ZN3c10')")
    ran = programs.python(SUM, status=1, HVDBIND_ENGINE="horovod")
    assert "ImportError" in ran.stderr and "HOROVOD_WITH_PYTORCH=1 pip install" in ran.stderr
    assert "Horovod is installed, but its torch extension does not load (undefined" in ran.stderr


def test_a_missing_framework_gives_the_install_command(programs):
    ran = programs.python("import sys; sys.modules['torch'] = None; import hvdbind.torch", status=1)
    assert "ImportError: hvdbind.torch needs torch" in ran.stderr
    assert "pip install 'torch>=2.1'" in ran.stderr
