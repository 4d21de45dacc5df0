"""Jobs whose ranks are started by hand, with torch's variables, and what may befall their start.

The ranks are forked from this program, so any number of them cost one import. Its arguments are the
scenarios to run. With HOST_PIDS, a process in each of two hosts, the ranks take turns on those.
"""

import ctypes
import multiprocessing
import os
import pickle
import re
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import hvdbind
import hvdbind.numpy as hvd

FORK = multiprocessing.get_context("fork")
HOSTS = os.environ.get("HOST_PIDS", "").split()
LIMIT = "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"
TIMED_OUT = f"{LIMIT}|torch's store .* timed out"  # which has the same limit
PATIENCE = int(os.environ.get("TEST_TIME_LIMIT", 240)) / 2


def move_to(host):
    for kind in ("net", "uts"):
        with open(f"/proc/{HOSTS[host]}/ns/{kind}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def start(work, rank, size=2, host=None, **variables):
    def run():
        if HOSTS:
            move_to(rank % 2 if host is None else host)
        else:
            os.environ["LOCAL_WORLD_SIZE"] = str(size)
        os.environ.update(variables, RANK=str(rank), WORLD_SIZE=str(size))
        work()

    process = FORK.Process(target=run, daemon=True)
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(PATIENCE)
    assert [process.exitcode for process in processes] == [0] * len(processes)


def train():
    hvd.init()
    expected = sum(range(hvd.size() + 1))
    for length in (1, 100_000):
        assert (hvd.allreduce(np.full(length, hvd.rank() + 1), op=hvd.Sum) == expected).all()
    assert hvd.allgather_object(str(hvd.rank())) == list(map(str, range(hvd.size())))


def train_and_leave():
    train()
    hvd.shutdown()


@contextmanager
def failing(message):
    with pytest.raises(hvd.HorovodInternalError, match=message):
        yield


def refused(message):
    def work():
        with failing(message):
            hvd.init()

    return work


def closed_descriptors():
    def work():
        os.closerange(0, 3)
        hvd.init()
        for descriptor in range(3):
            ctypes.CDLL(None).write(descriptor, b"\xff" * 50_000, 50_000)  # as a library would
        train_and_leave()

    finish(start(work, 0), start(work, 1))


def again_after_a_timeout():
    """Ranks 0 and 1 both give up on rank 2, so each has made one attempt more than it."""
    given_up = FORK.Barrier(3)

    def early():
        with failing(f"{TIMED_OUT}|failed on rank"):
            hvd.init()
        del os.environ[LIMIT]
        given_up.wait(PATIENCE)
        train_and_leave()

    ranks = [start(early, rank, 3, **{LIMIT: "1"}) for rank in (0, 1)]
    given_up.wait(PATIENCE)
    finish(*ranks, start(train_and_leave, 2, 3))


def again_after_a_timeout_on_one_rank():
    """Rank 1 gives up while rank 0 would go on waiting."""
    given_up = FORK.Event()

    def patient():
        try:
            hvd.init()
        except hvd.HorovodInternalError as error:
            assert "init() failed on rank 1" in str(error)
        train_and_leave()

    def hasty():
        with failing(TIMED_OUT):
            hvd.init()
        del os.environ[LIMIT]
        given_up.set()
        train_and_leave()

    ranks = [start(patient, 0, 3), start(hasty, 1, 3, **{LIMIT: "1"})]
    assert given_up.wait(PATIENCE)
    finish(*ranks, start(train_and_leave, 2, 3))


def two_jobs_with_one_port():
    formed, done = FORK.Barrier(3), FORK.Event()

    def first():
        hvd.init()
        formed.wait(PATIENCE)
        assert done.wait(PATIENCE)
        train_and_leave()

    ranks = [start(first, 0), start(first, 1)]
    formed.wait(PATIENCE)
    finish(*(start(refused(f"is rank {rank} of this job.*MASTER_PORT"), rank) for rank in (0, 1)))
    done.set()
    finish(*ranks)


def one_job_after_another_with_one_port():
    """A forked child of the first job's rank, such as a DataLoader's worker, is still alive."""
    done = FORK.Event()

    def leaving_a_child():
        train()
        if not os.fork():
            os.closerange(0, 3)
            done.wait(PATIENCE)
            os._exit(0)
        hvd.shutdown()
        train_and_leave()
        done.set()

    finish(start(leaving_a_child, 0), start(leaving_a_child, 1))


def different_versions():
    message = f"version of hvdbind: {hvdbind.__version__} on ranks 0, 2; 99.0 on rank 1"
    told = refused(re.escape(message))

    def newer():
        hvdbind.__version__ = "99.0"
        told()

    finish(start(told, 0, 3), start(newer, 1, 3), start(told, 2, 3))


def different_settings():
    elastic = refused("HOROVOD_ELASTIC: 0 on rank 0; 1 on rank 1")
    finish(start(elastic, 0), start(elastic, 1, HOROVOD_ELASTIC="1"))
    for rank in () if HOSTS else (0, 1):
        told = refused(f"HVDBIND_ENGINE.*gloo on rank {rank}")
        finish(start(told, rank, HVDBIND_ENGINE="gloo"), start(told, 1 - rank))


def settings_that_may_differ():
    own = {
        "HVDBIND_ENGINE": "gloo" if HOSTS else "shm",
        "HVDBIND_CHECK_REPLICAS": "off",
        "HOROVOD_FUSION_THRESHOLD": "0",
        "HOROVOD_HIERARCHICAL_ALLREDUCE": "0",
        "HOROVOD_ELASTIC": "0",
        LIMIT: "9999",
    }
    finish(start(train_and_leave, 0), start(train_and_leave, 1, **own))


def too_many_ranks():
    told = refused("513 ranks, and its shared memory takes at most 512")
    waits = refused("waited")
    finish(start(told, 0, 513), start(told, 7, 513), start(waits, 7, 512, **{LIMIT: "0.01"}))


def an_unsigned_pickle():
    """Rank 1 sends the length and the bytes that an object takes, but signs nothing."""

    class Witness:
        def __reduce__(self):
            return open, ("unpickled", "w")

    def work():
        hvd.init()
        data = np.frombuffer(pickle.dumps(Witness()) + bytes(32), np.uint8).copy()
        if hvd.rank():
            for array in (np.array([data.size]), data):
                hvd.broadcast(array, 1)
            for array in (np.array([data.size]), data):
                hvd.allgather(array)
        else:
            with failing("object from rank 1 is not signed"):
                hvd.broadcast_object(None, 1)
            with failing("object from rank 1 is not signed"):
                hvd.allgather_object(None)
        assert hvd.broadcast_object(hvd.rank() and "signed", 1) == "signed"
        hvd.shutdown()

    finish(start(work, 0), start(work, 1))
    assert not Path("unpickled").exists()


def the_store_keeps_no_secret():
    def work():
        train()
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        values = [store.get(key) for key in store.list_keys()]
        assert values and not re.search(rb"[0-9a-f]{64}", b" ".join(values))
        hvd.barrier()
        hvd.shutdown()

    finish(start(work, 0), start(work, 1))


def a_place_is_given_once():
    """Two processes on different hosts are rank 1, and either may be the first to ask."""
    turned_away = FORK.Event()

    def rival():
        try:
            train_and_leave()
        except hvd.HorovodInternalError as error:
            assert "is rank 1 of this job already" in str(error) and not turned_away.is_set()
            turned_away.set()

    ranks = [start(train_and_leave, 0, 3), start(rival, 1, 3, host=0), start(rival, 1, 3, host=1)]
    assert turned_away.wait(PATIENCE)
    finish(*ranks, start(train_and_leave, 2, 3))


def a_rank_keeps_its_own_secret():
    """It takes no other from the store, where anyone could have put one."""
    own = {"HVDBIND_SECRET": "ours"}
    finish(start(train_and_leave, 0, **own), start(train_and_leave, 1, **own))
    first = start(hvd.init, 0)
    finish(start(refused("does not share this job's secret"), 1, **own))
    first.kill()


if __name__ == "__main__":
    if HOSTS:
        import torch.distributed as dist

        move_to(0)
    for scenario in sys.argv[1:]:
        print(scenario, file=sys.stderr, flush=True)
        with socket.create_server(("localhost", 0)) as free:
            port = free.getsockname()[1]
        # On one host the address is only a name, which no other test must have.
        address = "alpha" if HOSTS else f"job{os.getpid()}"
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
        globals()[scenario]()
