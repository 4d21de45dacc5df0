"""Random programs of all ops on shared tensors, checked against blocking calls in NumPy.

All ranks draw the same program and follow its one order. Each works out what every rank's tensors
would hold if each op ended before the next began. The real ops are mostly async, so they give those
results only if the engine orders the ones that share memory.
"""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.interrupts import interrupted, meet, unless_abandoned_by

DTYPES = ["int32", "int64", "float64"]  # each rank has one buffer of each
MOST_STEPS = 12  # so that sums of values under 100, over 4 ranks, stay exact
REDUCTIONS = ["allreduce", "allreduce_", "allreduce_", "grouped_allreduce", "grouped_allreduce_"]
OTHERS = [
    *("broadcast", "broadcast_", "allgather", "grouped_allgather", "alltoall", "reducescatter"),
    *("grouped_reducescatter", "reduce", "gather", "scatter", "send", "send", "barrier"),
]
REDUCERS = {"Sum": np.sum, "Min": np.min, "Max": np.max}


class View(NamedTuple):
    dtype: str
    start: int
    rows: int
    width: int
    layout: str

    def of(self, buffers):
        count, rest = self.rows * self.width, buffers[self.dtype][self.start :]
        if self.layout == "transposed":
            return rest[:count].reshape(self.width, self.rows).T
        step = 2 if self.layout == "strided" else 1
        return rest[: count * step : step].reshape(self.rows, self.width)


class Step(NamedTuple):
    kind: str  # the blocking function. A "send" is a recv on the other rank
    process_set: object
    ranks: list  # those that take part
    root: int  # or the sender
    reducer: str
    name: object
    views: dict  # by rank, one for each tensor of the op
    splits: dict  # by rank, the rows that it gives to each of `ranks`

    @property
    def in_place(self):
        return self.kind.endswith("_")

    @property
    def family(self):
        return self.kind.removeprefix("grouped_").rstrip("_")

    @property
    def dtypes(self):
        return {view.dtype for view in self.views[self.root]}


def draw_step(chance, kind, process_set, ranks, name, length):
    ranks = sorted(chance.sample(ranks, 2)) if kind == "send" else ranks
    count = chance.randint(1, 3) if kind.startswith("grouped") else 1
    width = chance.randint(1, 3)
    most = length // (2 * width * len(ranks))
    splits = {rank: [chance.randint(0, most) for _ in ranks] for rank in ranks}
    root = chance.choice(ranks)
    is_ragged = kind.endswith(("gather", "alltoall", "scatter")) and "reduce" not in kind
    views = {rank: [] for rank in ranks}
    # The tensors of a group lie in different buffers, or the order of its writes would matter.
    for dtype in chance.sample(DTYPES, count):
        for rank in ranks:
            rows = sum(splits[rank if is_ragged else root])
            layout = chance.choice(["plain", "plain", "strided", "transposed"])
            room = length - rows * width * (2 if layout == "strided" else 1)
            start = chance.choice([0, chance.randint(0, room)])
            views[rank].append(View(dtype, start, rows, width, layout))
    reducer = "Sum" if "reducescatter" in kind else chance.choice(["Sum", *REDUCERS])
    return Step(kind, process_set, ranks, root, reducer, name, views, splits)


def result_of(step, inputs, rank):
    """What `rank` gets for one tensor of the op, given each rank's input."""
    family, index, in_order = step.family, step.ranks.index(rank), list(inputs.values())

    def share_from(giver):
        return np.split(inputs[giver], np.cumsum(step.splits[giver]))[index]

    if family == "barrier" or (family == "send" and rank == step.root):
        return None
    if family in ("reduce", "gather") and rank != step.root:
        return None
    if family in ("broadcast", "send"):
        return inputs[step.root]
    if family in ("allgather", "gather"):
        return np.concatenate(in_order)
    if family == "scatter":
        return share_from(step.root)
    if family == "alltoall":
        return np.concatenate(list(map(share_from, step.ranks)))
    reduced = REDUCERS[step.reducer](in_order, axis=0).astype(in_order[0].dtype)
    return np.array_split(reduced, len(in_order))[index] if family == "reducescatter" else reduced


class Model:
    """The buffers of all ranks, in a job whose ops all block."""

    def __init__(self, seed, size, length):
        values = np.random.default_rng(seed).integers(100, size=(size, len(DTYPES), length))
        self.buffers = [{d: row.astype(d) for d, row in zip(DTYPES, own)} for own in values]

    def inputs(self, step, rank):
        return [view.of(self.buffers[rank]).copy() for view in step.views[rank]]

    def results(self, step):
        """By rank, one for each tensor of the op."""
        tensors = zip(*(self.inputs(step, rank) for rank in step.ranks))
        inputs = [dict(zip(step.ranks, each)) for each in tensors]
        return {rank: [result_of(step, each, rank) for each in inputs] for rank in step.ranks}

    def apply(self, step, results):
        for rank in step.ranks if step.in_place else ():
            for view, result in zip(step.views[rank], results[rank]):
                view.of(self.buffers[rank])[...] = result


class Player:
    """This rank's part in one program."""

    def __init__(self, hvd, kit, model, own_chance):
        self.hvd, self.kit, self.model, self.own_chance = hvd, kit, model, own_chance
        self.rank = hvd.rank()
        self.buffers = {d: kit.tensor(own) for d, own in model.buffers[self.rank].items()}
        self.pending = []
        self.history = []

    def play(self, step, victim):
        """`victim` is the rank that is interrupted in this step, if any."""
        self.history.append(step)
        results = self.model.results(step)
        is_receiver = step.kind == "send" and victim != step.root
        is_abandoned = victim is not None and not is_receiver
        if self.rank in step.ranks:
            if self.own_chance.random() < 0.03:
                time.sleep(0.002)
            if victim is not None:
                self._interrupt(step, victim)
            if not is_abandoned:
                self._submit(step, results[self.rank])
            elif self.rank != victim:
                # On copies, so that the buffers are the same whichever way it ends.
                copies = list(map(self.kit.tensor, self.model.inputs(step, self.rank)))
                with unless_abandoned_by(victim):
                    self._check(step, self._call(step, copies), results[self.rank])
        if not is_abandoned:
            self.model.apply(step, results)

    def finish(self):
        self._synchronize(len(self.pending))
        for dtype, expected in self.model.buffers[self.rank].items():
            self._compare(self.buffers[dtype], expected, f"the buffer of {dtype}", True)

    def _tensors(self, step):
        return [view.of(self.buffers) for view in step.views[self.rank]]

    def _interrupt(self, step, victim):
        if self.rank == victim:
            self._synchronize(len(self.pending))  # an interrupt in a transfer would end the job
            with interrupted():
                self._call(step, self._tensors(step))
        if step.kind != "send":
            meet(self.hvd, self.kit, process_set=step.process_set)
        elif self.rank == victim:
            self.hvd.send(self.kit.tensor([0]), sum(step.ranks) - victim, name="go on")
        else:
            self.hvd.recv(victim, name="go on")

    def _submit(self, step, expected):
        if step.kind == "barrier" or self.own_chance.random() < 0.25:
            self._check(step, self._call(step, self._tensors(step)), expected)
        else:
            self.pending.append((step, self._call(step, self._tensors(step), "_async"), expected))
        if self.pending and self.own_chance.random() < 0.1:
            self._synchronize(1)

    def _synchronize(self, count):
        self.own_chance.shuffle(self.pending)
        for _ in range(count):
            step, handle, expected = self.pending.pop()
            result = self.hvd.synchronize(handle)
            if not step.in_place:  # whose tensor a later op may be writing by now
                self._check(step, result, expected)

    def _call(self, step, tensors, form=""):
        kind, options = step.kind, {"name": step.name, "process_set": step.process_set}
        arguments = [tensors if kind.startswith("grouped") else tensors[0]]
        if kind == "barrier":
            return self.hvd.barrier(step.process_set)
        if kind == "send" and self.rank == step.root:
            arguments.append(sum(step.ranks) - step.root)
        elif kind == "send":
            kind, arguments = "recv", [step.root]
        if step.family in ("broadcast", "reduce", "gather", "scatter"):
            arguments.append(step.root)
        if kind in ("alltoall", "scatter"):
            options["splits"] = step.splits[self.rank]
        if "reduce" in kind:
            options["op"] = getattr(self.hvd, step.reducer)
        return getattr(self.hvd, kind.rstrip("_") + form + "_" * step.in_place)(
            *arguments, **options
        )

    def _check(self, step, result, expected):
        result = result[0] if step.kind == "alltoall" else result
        results = result if step.kind.startswith("grouped") else [result]
        assert len(results) == len(expected)
        number = next(n for n, each in enumerate(self.history) if each is step)
        reads_a_result = any(s.in_place and s.dtypes & step.dtypes for s in self.history[:number])
        for actual, wanted in zip(results, expected):
            self._compare(actual, wanted, f"the result of step {number}", reads_a_result)

    def _compare(self, actual, expected, what, reads_a_result):
        if actual is None or expected is None:
            is_right = actual is expected
        else:
            actual = self.kit.numpy(actual)
            is_right = actual.dtype == expected.dtype and np.array_equal(actual, expected)
        # After a death, the op that should have written the input may have failed on a peer.
        assert is_right or (reads_a_result and Path("killed").exists()), "\n".join(
            [f"On rank {self.rank}, {what} is\n{actual}\nand not\n{expected}\nafter these steps:"]
            + [f"{number}: {step}" for number, step in enumerate(self.history)]
        )


def play_program(hvd, kit, chance, own_chance, sets):
    """Draws a program, plays this rank's part in it, and returns the number of its ops."""
    length = chance.choices([48, 3000, 60_000, 600_000], [60, 30, 4, 0.5])[0]
    player = Player(hvd, kit, Model(chance.getrandbits(32), hvd.size(), length), own_chance)
    count, has_join = chance.randint(1, MOST_STEPS), chance.random() < 0.1
    # The step before which each rank joins, with its earlier ops still in flight.
    ends = [chance.randint(0, count) if has_join else count for _ in range(hvd.size())]
    played = 0
    for number in range(count):
        kind = chance.choice(REDUCTIONS if has_join else REDUCTIONS * 2 + OTHERS)
        process_set, name = chance.choice(sets), chance.choice([None, f"step {number}"])
        ranks = [rank for rank in process_set.ranks if number < ends[rank]]
        if len(ranks) < (2 if kind == "send" else 1):
            continue
        step = draw_step(chance, kind, process_set, ranks, name, length)
        is_interrupted = len(ranks) > 1 and not has_join and chance.random() < 0.02
        player.play(step, chance.choice(step.ranks) if is_interrupted else None)
        played += 1
    if has_join:
        hvd.join()
    player.finish()
    return played
