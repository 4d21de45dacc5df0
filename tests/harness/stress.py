"""One rank of the stress test: rounds of random ops, each checked against NumPy.

    python -m harness.stress shuffled|ordered SEED OPS [VICTIM]

All ranks draw the same round. In a shuffled one, each submits its part in an order of its own, from
some threads. Some ops share a tensor, some ranks come late, and with STRESS_FRAMEWORK=torch some
tensors have their storage replaced while in flight. An ordered round is a program of harness.model.
"""

import importlib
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

from harness.frameworks import KITS
from harness.model import play_program

KIT = KITS[os.environ.get("STRESS_FRAMEWORK", "numpy")]()
hvd = importlib.import_module(f"hvdbind.{KIT.name}")

DTYPES = [dtype for dtype in KIT.dtypes if dtype != "bfloat16"]
REDUCERS = {hvd.Sum: np.sum, hvd.Max: np.max, hvd.Min: np.min, hvd.Product: np.prod}
PATTERN = np.random.default_rng(0).integers(0, 3, 1 << 21, np.int8)  # exact in every dtype


def draw(chance, name, sets, joined):
    """Returns this rank's ops, each as a way to start it and its expected result."""
    kinds = ["allreduce"] * 4 + ["broadcast", "allgather", "reducescatter", "alltoall"] * (
        not joined
    )
    kind, process_set = chance.choice(kinds), chance.choice(sets)
    dtype, width = chance.choice(DTYPES), chance.randint(1, 5)
    op = chance.choice([hvd.Sum, hvd.Product] if "complex" in dtype else list(REDUCERS))
    most = chance.choices([3, 300, 20_000, 100_000], [60, 30, 2, 0.2])[0]
    ranks = [rank for rank in process_set.ranks if rank not in joined]
    splits = [[chance.randint(0, most // 2) for _ in ranks] for _ in ranks]
    rows = [chance.randint(0, most)] * len(ranks)
    rows = list(map(sum, splits)) if kind in ("allgather", "alltoall") else rows
    starts = [chance.randrange(1 << 19) for _ in ranks]
    root, in_place = chance.randrange(len(process_set.ranks)), chance.random() < 0.5
    twist = chance.choice([None] * 7 + ["twice in a group", "in two ops", "replaced"])
    if hvd.rank() not in ranks:
        return []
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
    tensor = KIT.tensor(inputs[me])
    start = partial(getattr(hvd, f"{kind}_async{suffix}"), tensor, **options)
    if twist == "twice in a group" and kind == "allreduce":
        start = partial(getattr(hvd, f"grouped_allreduce_async{suffix}"), [tensor] * 2, **options)
    elif twist == "in two ops" and (not suffix or kind == "broadcast" or op in (hvd.Min, hvd.Max)):
        return [(start, expected), (partial(start, name=f"{name} again"), expected)]  # idempotent
    elif twist == "replaced" and KIT.name == "torch":
        start = partial(start_and_replace, start, tensor, expected if suffix else inputs[me] * 0)
    return [(start, expected)]


def start_and_replace(start, tensor, values):
    handle = start()
    tensor.data = KIT.tensor(values, KIT.dtype(tensor))
    return handle


def check(ops):
    for handle, expected in [(start(), expected) for start, expected in ops]:
        result = hvd.synchronize(handle)
        result = KIT.numpy(result[0] if isinstance(result, tuple) else result)
        assert result.dtype == expected.dtype and np.array_equal(result, expected)


def play_round(chance, own_chance, sets, threads):
    everyone = range(hvd.size())
    joined = chance.sample(everyone, chance.randrange(hvd.size())) if chance.random() < 0.1 else []
    count = chance.choice([1, 1, 5, 60])
    ops = [op for n in range(count) for op in draw(chance, f"op {n}", sets, joined)]
    if own_chance.random() < 0.1:
        time.sleep(0.003)
    own_chance.shuffle(ops)
    if (ways := own_chance.randint(1, 3)) == 1:
        check(ops)
    else:
        list(threads.map(check, [ops[way::ways] for way in range(ways)]))
    if joined:
        hvd.join()
    else:  # blocking, unnamed and small, as the quickest path wants them
        own, factor = KIT.tensor([hvd.rank()]), chance.randrange(100)
        assert hvd.allreduce_(own * factor, op=hvd.Sum) == sum(everyone) * factor
    return count + 1


def die():
    Path("killed").write_text(repr(time.time()))
    os.kill(os.getpid(), 9)


def main(style, seed, wanted, victim=None):
    hvd.init()
    chance, own_chance = random.Random(seed), random.Random(f"{seed} {hvd.rank()}")
    subsets = (itertools.combinations(range(hvd.size()), n) for n in range(1, hvd.size()))
    sets = [hvd.add_process_set(ranks) for ranks in itertools.chain(*subsets)]
    sets += [hvd.global_process_set] * (len(sets) + 1)
    if hvd.rank() == victim:
        threading.Timer(own_chance.uniform(0, 0.3), die).start()
    done, rank = 0, hvd.rank()
    with ThreadPoolExecutor(3) as threads:
        play = {
            "shuffled": partial(play_round, chance, own_chance, sets, threads),
            "ordered": partial(play_program, hvd, KIT, chance, own_chance, sets),
        }[style]
        try:
            while done < wanted:
                done += play()
            hvd.barrier()  # or a late peer of an abandoned op would hear that this rank has left
        except hvd.HorovodInternalError as error:
            if victim is None:
                raise
            delay = time.time() - float(Path("killed").read_text())
            print(f"rank {rank} was told after {delay:.2f} s: {error}")
            hvd.shutdown()
        else:
            print(f"rank {rank} has checked its part of {done} ops")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
