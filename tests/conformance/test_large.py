"""Results that fit in no cache, and lengths that do not fit in 32 bits."""

import numpy as np
import pytest

WIDTH = 65_521  # a prime, so that no chunk of a transfer starts where another does in its row


@pytest.mark.native
def test_large_shares_that_start_and_end_within_cache_lines(hvd, fw):
    def share(sender, receiver):
        pattern = (np.arange(WIDTH) * (sender + 1) + receiver).astype(np.uint8)
        return np.resize(pattern, 2**23 // size + 13 * sender + 7 * receiver + 1)

    rank, size = hvd.rank(), hvd.size()
    gathered = hvd.allgather(fw.tensor(share(rank, 0)))
    assert np.array_equal(fw.numpy(gathered), np.concatenate([share(r, 0) for r in range(size)]))
    sent = [share(rank, r) for r in range(size)]
    received, _ = hvd.alltoall(fw.tensor(np.concatenate(sent)), list(map(len, sent)))
    assert np.array_equal(fw.numpy(received), np.concatenate([share(r, rank) for r in range(size)]))


@pytest.mark.slow
@pytest.mark.native
def test_a_tensor_above_2_gib(hvd, fw, slots):
    if fw.name not in ("numpy", "torch") or slots not in ([2], [2, 1]):
        pytest.skip("the transport does not know the framework, and memory is short")
    pattern = (np.arange(WIDTH) % 61).astype(np.uint8)
    rows = np.empty((2**31 // WIDTH + 10, WIDTH), np.uint8)
    rows[:] = pattern * (hvd.rank() + 1)
    tensor = rows if fw.name == "numpy" else fw.torch.from_numpy(rows)
    hvd.allreduce_(tensor, op=hvd.Sum)
    expected = pattern * sum(range(hvd.size() + 1))
    assert all((part == expected).all() for part in np.array_split(rows, 10_000))
    rows[-1] = hvd.rank()
    assert (fw.numpy(hvd.broadcast_(tensor, 1))[-2:] == [expected, [1] * WIDTH]).all()
