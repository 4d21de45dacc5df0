"""Whole torch programs: the example, the launchers and the extension check."""

import pytest

from harness.programs import HVDRUN

SUM = """
    import torch, hvdbind.torch as hvd
    hvd.init()
    print(f"{hvd.engine_name()} {hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum)}")
    """


@pytest.mark.slow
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


def test_the_alias_on_this_engine(programs):
    """On Horovod, the engine must still find the real one."""
    source = SUM.replace("import torch, hvdbind.torch as hvd", "import torch, horovod.torch as hvd")
    checks = """
    import hvdbind.torch, horovod.torch.mpi_ops
    assert hvd is hvdbind.torch and horovod.torch.mpi_ops.Sum == hvd.Sum
    """
    assert programs.aliased_job(2, source + checks).stdout.count(f"{programs.engine} 3") == 2


@pytest.mark.native
def test_every_item_goes_to_exactly_one_worker(programs):
    programs.job(
        2,
        """
        import pytest, hvdbind.torch as hvd
        from hvdbind.torch.data import shard, worker_count, worker_index
        from torch.utils.data import DataLoader, IterableDataset

        class Stream(IterableDataset):
            def __init__(self):
                self.made_early = shard(range(100, 110))

            def __iter__(self):
                yield from self.made_early
                yield from shard(iter(range(200, 211)))
                yield from shard([300, 301])  # fewer items than workers
                yield f"{worker_index()} of {worker_count()}"

        if __name__ == "__main__":
            hvd.init()
            rank = hvd.rank()
            for method, workers, readers in [
                (None, 0, ["0 of 2", "1 of 2"]),
                ("fork", 2, ["0 of 4", "1 of 4", "2 of 4", "3 of 4"]),
                ("spawn", 1 + rank, ["0 of 2", "1 of 4", "3 of 4"]),
            ]:
                options = {"num_workers": workers, "multiprocessing_context": method}
                loader = DataLoader(Stream(), None, **options)
                read = sorted(map(str, sum(hvd.allgather_object(list(loader)), [])))
                items = map(str, [*range(100, 110), *range(200, 211), 300, 301])
                assert read == sorted([*items, *readers]), read
            by_index = DataLoader(shard(range(7)), None, num_workers=2)
            assert list(by_index) == list(range(rank, 7, 2))
            with pytest.raises(TypeError, match="sorted"):
                shard({"a", "b"})
        """,
    )


@pytest.mark.native
@pytest.mark.slow
def test_the_uneven_stream_example(programs):
    programs.example("torch_uneven_stream.py")
