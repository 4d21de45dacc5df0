"""The trace and the report."""

import json
import re
from collections import Counter

import pytest

from harness.programs import START, launcher


def events_in(path):
    return [event for event in json.loads(path.read_text()) if event["name"] != "job"]


def test_every_rank_is_in_the_trace_and_the_straggler_is_named(programs):
    (programs.folder / "a trace").write_text("an older one " * 9999)
    source = r"""
hvd.init()
for _ in range(5):
    time.sleep(0.1 * (hvd.rank() == 1))
    hvd.allreduce(np.ones(1 << 18), name='"odd\\ \n')
    hvd.allreduce_(np.ones(1), name="small")
"""
    flags = ["--timeline-filename", "a trace", "--report"]
    ran = programs.run([*launcher(programs.engine, 3), *flags, *programs.script(START + source)])
    events = events_in(programs.folder / "a trace")
    seen = Counter((event["pid"], event["ph"], event["name"]) for event in events)
    for rank in range(3):
        for name in ('allreduce "odd\\', "allreduce small"):
            assert seen[rank, "b", name] == seen[rank, "e", name] == 5
        assert seen[rank, "B", "transferring"] == seen[rank, "E", "transferring"] == 5
    rows = re.findall(r"(\d) +([\d.]+) s +\d+% +([\d.]+) s", ran.stderr)
    assert [rank for rank, _, _ in rows] == ["0", "1", "2"]
    assert float(rows[1][1]) >= 0.5 and float(rows[0][2]) > 0.3
    assert ran.stderr.count("The straggler is rank 1") == 1


@pytest.mark.engines("shm")
def test_a_crash_leaves_a_whole_trace_that_shows_the_unfinished_op(job, programs):
    source = """
        hvd.init()
        hvd.allreduce_async(np.ones(1), name=f"only on {hvd.rank()}")
        time.sleep(0.5)
        os.kill(os.getpid(), 9)
        """
    job(2, source, status=137, HOROVOD_TIMELINE="trace")
    begun = {e["name"] for e in events_in(programs.folder / "trace") if e["ph"] == "b"}
    assert begun == {"allreduce only on 0", "allreduce only on 1"}


@pytest.mark.engines("shm")
def test_start_and_stop(job, programs):
    source = """
        import resource
        hvd.init()
        with pytest.raises(FileNotFoundError, match="nowhere"):
            hvd.start_timeline("nowhere/trace")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # as on a full disk
        hvd.start_timeline(f"no room {hvd.rank()}")
        assert hvd.allreduce(np.array(hvd.rank() + 1), name="before", op=hvd.Sum) == 3
        hvd.stop_timeline()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        hvd.start_timeline("trace", mark_cycles=True)
        hvd.allreduce(np.ones(1), name="during")
        hvd.stop_timeline()
        hvd.allreduce(np.ones(1), name="after")
        """
    assert "no room 1 ends here" in job(2, source, HOROVOD_TIMELINE="DYNAMIC").stderr
    ended = [e for e in events_in(programs.folder / "trace") if e["ph"] == "e"]
    assert sorted((e["pid"], e["args"]["op"]) for e in ended) == [(0, "during"), (1, "during")]
    assert not (programs.folder / "DYNAMIC").exists()


@pytest.mark.engines("shm")
def test_the_trace_is_whole_when_the_disk_fills(job, programs):
    source = """
        import resource
        hvd.init()
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        for path, count in [("trace", 1), ("trace", 100), ("tiny", 1)]:
            hvd.start_timeline(path)
            for number in range(count):
                assert hvd.allreduce(np.array(hvd.rank() + 1), name=str(number), op=hvd.Sum) == 3
            hvd.stop_timeline()
            hvd.barrier()
            if count > 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))
        """
    assert "trace ends here" in job(2, source).stderr
    ended = {(e["pid"], e["name"]) for e in events_in(programs.folder / "trace") if e["ph"] == "e"}
    assert ended >= {(0, "allreduce 0"), (1, "allreduce 0")}
    assert events_in(programs.folder / "tiny") == []
