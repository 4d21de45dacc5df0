"""`import horovod` as a name for hvdbind."""

import sys

import pytest

from harness.programs import HVDRUN

PROGRAM = """
    import importlib.metadata, importlib.util, multiprocessing, subprocess, sys, pytest

    def is_ours():
        import horovod.common, hvdbind.common
        return horovod.common is hvdbind.common

    if __name__ == "__main__":
        if sys.argv[1:] == ["by call"]:
            assert importlib.util.find_spec("horovod") is None
            import hvdbind
            hvdbind.alias_horovod()
            hvdbind.alias_horovod()
        assert importlib.util.find_spec("horovod.runner.util.threads")
        import horovod, hvdbind.common.exceptions
        from horovod.common import check_extension, init, rank, size
        from horovod.common.util import is_version_greater_equal_than
        from horovod.runner.util.threads import in_thread
        assert is_ours() and horovod.__file__ == hvdbind.__file__
        assert is_version_greater_equal_than(horovod.__version__, "0.28.0")
        assert not is_version_greater_equal_than("2.9.1", "2.10.0")
        assert importlib.import_module("horovod.common.exceptions") is hvdbind.common.exceptions
        assert hvdbind.common.__spec__.name == "hvdbind.common"
        in_thread(init).join()
        assert (rank(), size()) == (hvdbind.common.rank(), 1)
        assert importlib.metadata.version("horovod").startswith(horovod.__version__)
        assert importlib.util.find_spec("horovod.runner.gloo_run")
        with pytest.raises(ImportError, match="has nothing like horovod.runner.gloo_run"):
            import horovod.runner.gloo_run
        for unknown in ["paddle", "engines", "common.nothing", "runner.util.nothing"]:
            assert importlib.util.find_spec(f"horovod.{unknown}") is None
        assert all(importlib.util.find_spec(f"horovod.{name}") for name in ["jax", "spark"])
        import horovod.numpy, horovod.data.data_loader_base
        assert horovod.numpy is hvdbind.numpy and horovod.data is hvdbind.data
        with pytest.raises(ImportError, match="mine.* is missing. Reinstall it with WITH_MINE=1"):
            check_extension("my.ops", "WITH_MINE", __file__, "mine")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            assert pool.apply(is_ours)
        assert hvdbind.run(is_ours) == horovod.runner.run(is_ours, num_proc=2) == [True, True]
        subprocess.run([sys.executable, "-c", "import horovod.common"], check=True)
    """


@pytest.mark.parametrize("way", ["hvdrun", "module", "by call"])
def test_each_way_to_turn_it_on(programs, way):
    python, path = programs.script(PROGRAM)
    before = {
        "hvdrun": [*HVDRUN, "-np", "1", "--as-horovod", python],
        "module": [python, "-m", "hvdbind", "--as-horovod"],
        "by call": [python],
    }
    programs.run([*before[way], path, way])


def test_the_helpers_that_clients_import(programs):
    source = """
        import os, sys, time, pytest, horovod
        assert issubclass(horovod.common.exceptions.HorovodInternalError, RuntimeError)
        assert horovod.common.elastic.HostsUpdatedInterrupt and horovod.runner.run is horovod.run
        assert not hasattr(horovod, "torch")
        from horovod.common import util
        from horovod.runner.common.util import secret, timeout
        from horovod.runner.common.util.env import get_env_rank_and_size
        from horovod.runner.elastic.discovery import HostDiscoveryScript
        from horovod.runner.launch import run_commandline

        script = HostDiscoveryScript("echo a:2; echo; echo b", slots=3)
        assert script.find_available_hosts_and_slots() == {"a": 2, "b": 3}
        with pytest.raises(RuntimeError, match="exited with status 4"):
            HostDiscoveryScript("exit 4", 1).find_available_hosts_and_slots()
        assert [n for n in range(9) if util.check_num_rank_power_of_2(n)] == [1, 2, 4, 8]
        assert util.is_iterable("") and not util.is_iterable(3)
        extension = util.get_extension_full_path(horovod.__file__, "folder", "ops")
        assert extension.startswith(os.path.dirname(horovod.__file__) + "/folder/ops.cpython")
        assert get_env_rank_and_size() == (0, 1) and not util.gpu_available("numpy")
        with util.env(OMPI_COMM_WORLD_RANK="2", OMPI_COMM_WORLD_SIZE="3", PATH=None):
            assert get_env_rank_and_size() == (2, 3) and os.environ["PATH"]
        with util.env(HOROVOD_RANK="2"), pytest.raises(RuntimeError, match="SIZE is not set"):
            get_env_rank_and_size()
        key, other = secret.make_secret_key(), secret.make_secret_key()
        digest = secret.compute_digest(key, b"text")
        assert [secret.check_digest(k, b"text", digest) for k in (key, other)] == [True, False]
        timeout.Timeout(60, "Waited for {activity}").check_time_out_for("ranks")
        with pytest.raises(timeout.TimeoutException, match="Waited for ranks. Timeout after 0"):
            timeout.Timeout(0, "Waited for {activity}").check_time_out_for("ranks")
        sys.argv = ["horovodrun", "-np", "2", "--gloo", "sh", "-c", "exit 7"]
        run_commandline()
        """
    python, path = programs.script(source)
    programs.run([python, "-m", "hvdbind", "--as-horovod", path], status=7)


def test_the_module_needs_a_program(programs):
    ran = programs.run([sys.executable, "-m", "hvdbind", "--as-horovod"], status=2)
    assert "then a program" in ran.stderr


def test_horovod_run_and_its_keywords(programs):
    (programs.folder / "hosts").write_bytes(b"# mine\r\n\r\n localhost slots=2 \r\n")
    programs.python(
        """
        import pathlib, pytest, hvdbind
        hvdbind.alias_horovod()
        import horovod

        def work():
            print("from", hvdbind.topology().rank)
            return hvdbind.topology()

        assert horovod.run(work) == [(0, 1, 0, 1, 0, 1)]
        placed = horovod.run(work, np=2, hostfile="hosts", use_gloo=True, output_filename="logs")
        assert placed == [(0, 2, 0, 2, 0, 1), (1, 2, 1, 2, 0, 1)]
        assert pathlib.Path("logs/rank.1/stdout").read_text() == "from 1\\n"
        with pytest.raises(ValueError, match="than the 1 slots"):
            horovod.run(work, num_proc=2, hosts="localhost:1")
        """
    )
