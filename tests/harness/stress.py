"""One rank of the stress test: rounds of random ops, each checked against NumPy.

    python -m harness.stress SEED OPS [VICTIM]

All ranks draw the same round, and each submits its part in an order of its own, from some threads.
"""

import itertools
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import hvdbind.numpy as hvd
from harness.frameworks import NumpyKit

REDUCERS = {hvd.Sum: np.sum, hvd.Max: np.max, hvd.Min: np.min, hvd.Product: np.prod}
PATTERN = np.random.default_rng(0).integers(0, 3, 1 << 21, np.int8)  # exact in every dtype


def draw(chance, name, sets, joined):
    """Returns a way to start the op and its expected result, or None if this rank has no part."""
    kinds = ["allreduce"] * 4 + ["broadcast", "allgather", "reducescatter", "alltoall"] * (
        not joined
    )
    kind, process_set = chance.choice(kinds), chance.choice(sets)
    dtype, width = chance.choice(NumpyKit.dtypes), chance.randint(1, 5)
    op = chance.choice([hvd.Sum, hvd.Product] if "complex" in dtype else list(REDUCERS))
    most = chance.choices([3, 300, 20_000, 100_000], [60, 30, 2, 0.2])[0]
    ranks = [rank for rank in process_set.ranks if rank not in joined]
    splits = [[chance.randint(0, most // 2) for _ in ranks] for _ in ranks]
    rows = [chance.randint(0, most)] * len(ranks)
    rows = list(map(sum, splits)) if kind in ("allgather", "alltoall") else rows
    starts = [chance.randrange(1 << 19) for _ in ranks]
    root, in_place = chance.randrange(len(process_set.ranks)), chance.random() < 0.5
    if hvd.rank() not in ranks:
        return None
    me = ranks.index(hvd.rank())
    inputs = [
        PATTERN[s : s + n * width].astype(dtype).reshape(n, width) for s, n in zip(starts, rows)
    ]
    options = {"name": name, "process_set": process_set}
    if kind == "broadcast":
        expected, options["root_rank"] = inputs[root].copy(), ranks[root]
    elif kind == "allgather":
        expected = np.concatenate(inputs)
    elif kind == "alltoall":
        parts = (np.split(x, np.cumsum(sent))[me] for x, sent in zip(inputs, splits))
        expected, options["splits"] = np.concatenate(list(parts)), splits[me]
    else:
        expected, options["op"] = REDUCERS[op](inputs, axis=0).astype(dtype), op
        expected = np.array_split(expected, len(ranks))[me] if kind != "allreduce" else expected
    suffix = "_" * (in_place and kind in ("allreduce", "broadcast"))
    return partial(getattr(hvd, f"{kind}_async{suffix}"), inputs[me], **options), expected


def check(ops):
    for handle, expected in [(start(), expected) for start, expected in ops]:
        result = hvd.synchronize(handle)
        result = result[0] if isinstance(result, tuple) else result
        assert result.dtype == expected.dtype and np.array_equal(result, expected)


def play_round(chance, own_chance, sets, threads):
    everyone = range(hvd.size())
    joined = chance.sample(everyone, chance.randrange(hvd.size())) if chance.random() < 0.1 else []
    count = chance.choice([1, 1, 5, 60])
    ops = list(filter(None, [draw(chance, f"op {n}", sets, joined) for n in range(count)]))
    own_chance.shuffle(ops)
    if (ways := own_chance.randint(1, 3)) == 1:
        check(ops)
    else:
        list(threads.map(check, [ops[way::ways] for way in range(ways)]))
    if joined:
        hvd.join()
    else:  # blocking, unnamed and small, as the quickest path wants them
        own, factor = np.array([hvd.rank()]), chance.randrange(100)
        assert hvd.allreduce_(own * factor, op=hvd.Sum) == sum(everyone) * factor
    return count + 1


def die():
    Path("killed").write_text(repr(time.time()))
    os.kill(os.getpid(), 9)


def main(seed, wanted, victim=None):
    hvd.init()
    chance, own_chance = random.Random(seed), random.Random(f"{seed} {hvd.rank()}")
    subsets = (itertools.combinations(range(hvd.size()), n) for n in range(1, hvd.size()))
    sets = [hvd.add_process_set(ranks) for ranks in itertools.chain(*subsets)]
    sets += [hvd.global_process_set] * (len(sets) + 1)
    if hvd.rank() == victim:
        threading.Timer(own_chance.uniform(0, 0.3), die).start()
    done, rank = 0, hvd.rank()
    with ThreadPoolExecutor(3) as threads:
        try:
            while done < wanted:
                done += play_round(chance, own_chance, sets, threads)
        except hvd.HorovodInternalError as error:
            delay = time.time() - float(Path("killed").read_text())
            print(f"rank {rank} was told after {delay:.2f} s: {error}")
            hvd.shutdown()
        else:
            print(f"rank {rank} has checked its part of {done} ops")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
