"""Ops in flight end for the peers while a rank's program holds the GIL."""

import ctypes
import uuid
from pathlib import Path

import numpy as np
import pytest

from harness.inputs import total
from harness.programs import eventually

pytestmark = [
    pytest.mark.native,
    pytest.mark.frameworks("numpy", "torch"),
    pytest.mark.min_ranks(2),
]


def hold_the_gil(begun, until):
    """Makes one file, and returns whether the other came within half a minute."""
    wait = f"for _ in $(seq 1500); do [ -e {until} ] && exit; sleep 0.02; done; false"
    return ctypes.PyDLL(None).system(f": > {begun}; {wait}".encode()) == 0


def submit_every_kind(hvd, fw, rows, holder):
    """Returns each op's handle and expected result, by its name."""
    rank, size, peer = hvd.rank(), hvd.size(), (holder + 1) % hvd.size()
    base, ops = np.arange(size * rows * 2.0).reshape(-1, 2), {}
    each = [base * (r + 1) for r in range(size)]
    summed, ragged = base * total(hvd), np.concatenate([x[r:] for r, x in enumerate(each)])

    def own():
        return fw.variable(each[rank])

    def share(whole):
        return np.split(whole, size)[rank]

    def submit(name, function, *arguments, expected, **options):
        ops[name] = function(*arguments, name=name, **options), expected

    submit("allreduce", hvd.allreduce_async, own(), op=hvd.Sum, expected=summed)
    submit("average", hvd.allreduce_async, own(), expected=summed / size)
    submit("strided", hvd.allreduce_async_, own()[::2], op=hvd.Sum, expected=summed[::2])
    submit("broadcast", hvd.broadcast_async_, own().T, holder, expected=each[holder].T)
    submit("allgather", hvd.allgather_async, own()[rank:], expected=ragged)
    submit("alltoall", hvd.alltoall_async, own(), expected=np.concatenate(list(map(share, each))))
    submit("reducescatter", hvd.reducescatter_async, own(), op=hvd.Sum, expected=share(summed))
    for root in (holder, peer):
        total_here, rows_here = (summed, ragged) if rank == root else (None, None)
        submit(f"reduce {root}", hvd.reduce_async, own(), root, op=hvd.Sum, expected=total_here)
        submit(f"gather {root}", hvd.gather_async, own()[rank:], root, expected=rows_here)
        submit(f"scatter {root}", hvd.scatter_async, own(), root, expected=share(each[root]))
    if rank in (holder, peer):
        other = holder + peer - rank
        submit(f"from {rank}", hvd.send_async, own().T, other, expected=None)
        submit(f"from {other}", hvd.recv_async, other, expected=each[other].T)
    return ops


def check(hvd, fw, ops):
    for name, (handle, expected) in ops.items():
        result = hvd.synchronize(handle)
        assert (result is None) == (expected is None), name
        if result is not None:
            fw.check(result[0] if isinstance(result, tuple) else result, expected, 1e-12)


@pytest.mark.parametrize("rows", [2, pytest.param(20_000, marks=pytest.mark.engines("shm"))])
def test_every_kind_of_op_ends_for_the_peers(hvd, fw, rows):
    holder = 0 if rows == 2 else hvd.size() - 1
    begun, ended = hvd.broadcast_object([uuid.uuid4().hex for _ in range(2)])
    if hvd.rank() == holder:
        ops = submit_every_kind(hvd, fw, rows, holder)
        assert hold_the_gil(begun, until=ended), "The peers had to wait for the GIL."
        check(hvd, fw, ops)
        return
    eventually(Path(begun).exists)
    check(hvd, fw, submit_every_kind(hvd, fw, rows, holder))
    # The last peer to finish lets the holder go.
    Path(f"{ended}.{hvd.rank()}").touch()
    if len(list(Path().glob(f"{ended}.*"))) == hvd.size() - 1:
        Path(ended).touch()
