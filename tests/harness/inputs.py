"""Inputs that differ by rank, which every rank can rebuild to work out the expected result."""

import time
from contextlib import contextmanager

import numpy as np

# The dtypes that Horovod's CPU ops take. The Horovod engine widens bfloat16 for them.
HOROVOD_DTYPES = ("float16", "bfloat16", "float32", "float64", "int32", "int64")


def dtypes(hvd, fw):
    return [d for d in fw.dtypes if hvd.engine_name() != "horovod" or d in HOROVOD_DTYPES]


def whole_numbers(rank, shape, dtype="float32"):
    """Small enough that sums and products over four ranks are exact in every dtype."""
    random = np.random.default_rng([rank, *shape])
    if dtype == "bool":
        return random.integers(0, 2, shape).astype(bool)
    values = np.asarray(random.integers(0 if dtype.startswith("u") else -3, 4, shape))
    if dtype.startswith("complex"):
        values = values + 1j * random.integers(-2, 3, shape)
    return np.asarray(values, "float32" if dtype == "bfloat16" else dtype)


def everyone(hvd, shape, dtype="float32"):
    return np.stack([whole_numbers(rank, shape, dtype) for rank in range(hvd.size())])


def total(hvd):
    """The sum of rank + 1 over the job."""
    return hvd.size() * (hvd.size() + 1) // 2


@contextmanager
def process_sets(hvd, *rank_lists):
    added = [hvd.add_process_set(list(ranks)) for ranks in rank_lists]
    yield added
    for process_set in added:
        assert hvd.remove_process_set(process_set)


def await_poll(hvd, handle):
    """Waits without driving the op."""
    while not hvd.poll(handle):
        time.sleep(0.001)


def adasum(vectors):
    """The formula of Maleki et al. (2020), on a balanced tree."""
    if len(vectors) == 1:
        return vectors[0]
    half = 1 << (len(vectors) - 1).bit_length() - 1
    a, b = adasum(vectors[:half]), adasum(vectors[half:])
    dot = np.vdot(a, b)
    return (1 - dot / (2 * np.vdot(a, a))) * a + (1 - dot / (2 * np.vdot(b, b))) * b
