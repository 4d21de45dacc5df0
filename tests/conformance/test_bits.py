"""The bits of a sum depend on neither the form of the call, its neighbours nor its timing."""

import time
import zlib

import numpy as np
import pytest

# With two ranks there is only one way to add.
pytestmark = [
    pytest.mark.native,
    pytest.mark.frameworks("numpy", "torch"),
    pytest.mark.min_ranks(3),
]
# One element often has the same sum in two orders, so there are several of them.
LENGTHS = [*[1] * 6, 7, 250, 1000, 4099, 16_384, 70_001]


def awkward(rank, number, length, dtype):
    """Of both signs and many magnitudes, so that most additions round."""
    random = np.random.default_rng([rank, number])
    count = min(length, 1009)
    values = random.uniform(-1, 1, count) * 2.0 ** random.integers(-4, 5, count)
    return np.resize(values.astype(dtype), length)


@pytest.mark.parametrize(
    ("dtype", "prescale", "lengths"),
    [("float32", 1.0, [*LENGTHS, 1 << 20]), ("float16", 1.0, LENGTHS), ("float32", 0.37, LENGTHS)],
    ids=["float32", "float16", "prescaled"],
)
def test_every_way_to_ask_for_a_sum_gives_the_same_bits(hvd, fw, dtype, prescale, lengths):
    rank, options = hvd.rank(), {"op": hvd.Sum, "prescale_factor": prescale}
    tensors = [fw.tensor(awkward(rank, n, length, dtype)) for n, length in enumerate(lengths)]
    numbers = range(len(tensors))

    def burst(order, late=None):
        time.sleep(0.02 * (rank == late))
        handles = {n: hvd.allreduce_async(tensors[n], name=f"{n}", **options) for n in order}
        return [hvd.synchronize(handles[n]) for n in numbers]

    def checksums(results):
        return [zlib.crc32(fw.numpy(result).tobytes()) for result in results]

    blocking = [hvd.allreduce(tensor, **options) for tensor in tensors]
    for n, result in enumerate(blocking):
        head = min(lengths[n], 1009)
        terms = [awkward(r, n, head, dtype).astype(float) * prescale for r in range(hvd.size())]
        bound = np.abs(terms).sum(0) * hvd.size() * np.finfo(dtype).eps + np.finfo(dtype).tiny
        assert (abs(fw.numpy(result)[:head] - sum(terms)) <= bound).all()
    expected = hvd.broadcast_object(checksums(blocking))
    ways = {
        "blocking": lambda: blocking,
        "alone": lambda: [hvd.synchronize(hvd.allreduce_async(t, **options)) for t in tensors],
        "in a burst, with rank 0 late": lambda: burst(numbers, late=0),
        "in a burst, with the last rank late": lambda: burst(numbers[::-1], late=hvd.size() - 1),
        "in any order": lambda: burst(np.random.default_rng(rank).permutation(numbers).tolist()),
        "in a group, in place": lambda: hvd.grouped_allreduce_(tensors, **options),
    }
    for way, sums in ways.items():
        wrong = [n for n, got, wanted in zip(lengths, checksums(sums()), expected) if got != wanted]
        assert not wrong, f"{way}: other bits at the lengths {wrong}"
