"""Trainers that import Horovod by themselves, as released, against one process."""

import sys
from pathlib import Path

import pytest

from harness.programs import HVDRUN

HERE = Path(__file__).parent


@pytest.mark.parametrize("client", ["lightning", "tensorpack"])
def test_a_client_under_hvdrun(programs, client):
    command = [*HVDRUN, "-np", "2", "--as-horovod", sys.executable, HERE / f"use_{client}.py"]
    ran = programs.run(command, TF_USE_LEGACY_KERAS="1")
    assert ran.stdout.count("all checks passed") == 2


@pytest.mark.parametrize("client", ["lightning", "ignite"])
def test_a_client_still_chooses_horovod_beside_torchruns_variables(programs, client):
    asking = {
        "lightning": "import pytorch_lightning as pl; name = pl.Trainer().strategy.strategy_name",
        "ignite": "import ignite.distributed as idist; name = idist.backend()",
    }
    source = f"""
        import os, hvdbind
        hvdbind.alias_horovod()
        import torch, horovod.torch as hvd
        hvd.init()
        {asking[client]}
        assert os.environ["RANK"] == str(hvd.rank()) and not torch.distributed.is_initialized()
        assert name == "horovod", name
        """
    programs.job(2, source)


def test_ignite_starting_its_own_ranks(programs):
    ran = programs.run([sys.executable, "-m", "hvdbind", "--as-horovod", HERE / "use_ignite.py"])
    assert ran.stdout.count("all checks passed") == 3 + 2


def test_the_ignite_example(programs):
    programs.example("ignite_digits.py", "--as-horovod")
