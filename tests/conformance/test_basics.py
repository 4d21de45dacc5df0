"""Questions about the job, and arguments that make no sense."""

import importlib.util
import pickle
import socket
import time
from pathlib import Path

import numpy as np
import pytest


def test_place_in_the_job(hvd, slots):
    hvd.init()  # a second call does nothing
    assert hvd.is_initialized() and hvd.is_homogeneous() == (len(set(slots)) == 1)
    assert hvd.allgather_object(hvd.rank()) == list(range(hvd.size()))
    host, seat = [(host, seat) for host, n in enumerate(slots) for seat in range(n)][hvd.rank()]
    assert (hvd.local_rank(), hvd.local_size()) == (seat, slots[host])
    across = [other for other, n in enumerate(slots) if seat < n]
    assert (hvd.cross_rank(), hvd.cross_size()) == (across.index(host), len(across))
    assert hvd.global_process_set.ranks == list(range(hvd.size()))


def test_queries_tell_the_truth(hvd, fw):
    queries = [name for name in dir(hvd) if name.endswith(("_built", "_enabled"))]
    answers = {query: bool(getattr(hvd, query)()) for query in queries}
    assert len(queries) == 9
    if hvd.engine_name() == "horovod":
        horovod = pytest.importorskip(f"horovod.{fw.name}")
        assert answers == {query: bool(getattr(horovod, query)()) for query in queries}
    else:
        expected = {query: query.startswith(hvd.engine_name()) for query in queries}
        expected["gloo_built"] = bool(importlib.util.find_spec("torch"))
        expected["mpi_built"] = bool(importlib.util.find_spec("mpi4py"))
        assert answers == expected
    if answers["mpi_enabled"]:
        assert hvd.mpi_threads_supported()
    elif hvd.engine_name() != "horovod":
        with pytest.raises(ValueError, match="MPI is not enabled"):
            hvd.mpi_threads_supported()


def test_bad_arguments_name_their_cause(hvd, fw):
    size, tensor = hvd.size(), fw.tensor(np.ones(hvd.size()))
    cases = [
        (TypeError, "not object", lambda: hvd.allreduce(object())),
        (TypeError, "list of tensors", lambda: hvd.grouped_allreduce_async(tensor)),
        (ValueError, "at least one", lambda: hvd.grouped_allreduce_async([])),
        (TypeError, "name must be a string", lambda: hvd.allreduce_async(tensor, name=3)),
        (ValueError, "hvd.Average", lambda: hvd.allreduce(tensor, op=17)),
        (ValueError, "finite", lambda: hvd.allreduce(tensor, prescale_factor=np.nan)),
        (
            ValueError,
            "undefined for int32",
            lambda: hvd.allreduce(fw.tensor([1], "int32"), op=hvd.Adasum),
        ),
        (ValueError, f"Invalid root rank {size}", lambda: hvd.broadcast(tensor, size)),
        (ValueError, "Invalid root rank -1", lambda: hvd.broadcast(tensor, -1)),
        (TypeError, "root_rank must be an integer", lambda: hvd.broadcast(tensor, "0")),
        (ValueError, "splits needs", lambda: hvd.alltoall(tensor, splits=[1] * (size + 1))),
        (ValueError, "splits needs", lambda: hvd.alltoall(tensor, splits=[2] * size)),
        (ValueError, "splits needs", lambda: hvd.alltoall(tensor, splits=[-1] * size)),
        (ValueError, "integers", lambda: hvd.alltoall(tensor, splits=[0.5] * size)),
        (ValueError, "scalar", lambda: hvd.reducescatter(fw.tensor(1.0))),
        (ValueError, "Handle", lambda: hvd.poll(-5)),
    ]
    for error, message, call in cases:
        with pytest.raises(error, match=message):
            call()
    fw.check(hvd.allreduce(tensor, op=hvd.Sum), [size] * size)


def test_local_rank_zero_goes_first(hvd):
    built = Path(f"built on {socket.gethostname()}")
    with hvd.local_rank_zero_first():
        if hvd.local_rank() == 0:
            time.sleep(0.1)
            built.touch()
        assert built.exists()
    error = hvd.HorovodInternalError if hvd.local_rank() else OSError
    with pytest.raises(error, match="disk full"), hvd.local_rank_zero_first():
        assert hvd.local_rank() == 0
        raise OSError("disk full")


def test_every_public_function_and_class_has_a_docstring(hvd):
    exported = {name: getattr(hvd, name) for name in hvd.__all__}
    assert not [name for name, value in exported.items() if callable(value) and not value.__doc__]


def test_a_compressor_can_be_pickled_as_part_of_an_optimizer(hvd):
    choices = [each for each in vars(hvd.Compression).values() if isinstance(each, type)]
    assert hvd.Compression.fp16 in choices
    assert pickle.loads(pickle.dumps(choices)) == choices
