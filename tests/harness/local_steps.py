"""Local SGD and DiLoCo in one process, on a linear model with a mean squared error."""

import numpy as np
import psutil

from harness.network import CABLE
from harness.programs import launcher

RATE, INNER_MOMENTUM = 0.1, 0.5  # of the SGD that each host runs
LOCAL_SGD = {"sync_hosts_every": 3}
DILOCO = {"sync_hosts_every": 3, "outer_lr": 0.7, "outer_momentum": 0.9}


def initial_weights(seed=0):
    """The kernel and the bias."""
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype("float32") for shape in [(4, 2), (2,)]]


def batch(step, rank):
    rows = np.random.default_rng([step, rank]).normal(size=(3, 6)).astype("float32")
    return rows[:, :4], rows[:, 4:] + rank


def gradients(weights, step, ranks):
    """Of the loss on those ranks' batches together."""
    x, y = map(np.concatenate, zip(*(batch(step, rank) for rank in ranks)))
    error = 2 * (x @ weights[0] + weights[1] - y) / y.size
    return [x.T @ error, error.sum(0)]


def host_of(rank, slots):
    return int(np.searchsorted(np.cumsum(slots), rank, side="right"))


class Simulation:
    """`slots` has the number of ranks on each host. Without `sync_hosts_every`, give one host."""

    def __init__(self, slots, sync_hosts_every=None, outer_lr=1, outer_momentum=0, passes=1):
        self._every, self._lr, self._momentum = sync_hosts_every, outer_lr, outer_momentum
        self._slots, self._passes = list(slots), passes
        self._steps = self._steps_in_round = 0
        self._weights, self._velocities = np.zeros((2, len(slots), 10))  # a row for each host
        self._outer_velocity = np.zeros(10)
        self.load(initial_weights())

    def load(self, weights):
        self._weights[:] = self._start = _flat(weights)

    def weights(self, rank):
        return _shaped(self._weights[host_of(rank, self._slots)])

    def train(self, steps, skipping=()):
        """The hosts in `skipping` leave these steps out."""
        for _ in range(steps):
            for host, end in enumerate(np.cumsum(self._slots)):
                if host not in skipping:
                    self._step(host, range(end - self._slots[host], end))
            self._steps += 1
            self._steps_in_round += 1
            if self._steps_in_round == self._every:
                self.sync_hosts()
        return self

    def _step(self, host, ranks):
        batches = range(self._steps * self._passes, (self._steps + 1) * self._passes)
        gradient = sum(_flat(gradients(self.weights(ranks[0]), each, ranks)) for each in batches)
        self._velocities[host] = INNER_MOMENTUM * self._velocities[host] + gradient
        self._weights[host] -= RATE * self._velocities[host]

    def sync_hosts(self):
        if self._steps_in_round:
            gradient = self._start - np.average(self._weights, 0, self._slots)
            self._outer_velocity = self._momentum * self._outer_velocity + gradient
            step = gradient + self._momentum * self._outer_velocity
            self.load([self._start - self._lr * step])
        self._steps_in_round = 0
        return self

    def reset(self, slots):
        """Every host of the new job goes on from where the first one was."""
        self._slots = list(slots)
        self._weights = np.tile(self._weights[0], (len(slots), 1))
        self._velocities = np.tile(self._velocities[0], (len(slots), 1))
        return self

    def check(self, weights, rank, tolerance=2e-5):
        np.testing.assert_allclose(_flat(weights), _flat(self.weights(rank)), atol=tolerance)


def _flat(arrays):
    return np.concatenate([np.ravel(np.asarray(array, "float64")) for array in arrays])


def _shaped(row):
    return [row[:8].reshape(4, 2), row[8:]]


def run_with_a_death(programs, request, source, resuming=False, **variables):
    """A job of three, of which one dies within a round. It has two hosts, except on shm.

    The other two ranks go on, or with `resuming` a new job of two. The program makes 8 steps and
    an exchange, and then calls `check_survivor`.
    """
    network = programs.engine != "shm" and request.getfixturevalue("network")
    first, second = (
        launcher(programs.engine, layout, network)
        for layout in (["2+1", "1+1"] if network else [3, 2])
    )
    flags = ["--state-dir", "state", "--state-seconds", "0"] if resuming else ["--min-np", "2"]
    rest, variables = (
        [*flags, *programs.script(source)],
        {**variables, "HVDBIND_CHECK_REPLICAS": "error"},
    )
    if resuming:
        programs.run([*first, *rest], status=None, DEATHS="2@5", **variables)
        ran = programs.run([*second, *rest], **variables)
    else:
        ran = programs.run([*first, *rest], DEATHS="0@5", **variables)
    assert ran.stdout.count("the weights are right") == 2


def check_survivor(hvd, weights, steps_before):
    """The last commits before the death may not have reached the disk."""
    assert steps_before in range(1, 6)
    before, after = ([3], [2]) if hvd.local_size() == 2 else ([2, 1], [1, 1])
    expected = Simulation(before, **DILOCO).train(steps_before).reset(after)
    expected.train(8 - steps_before).sync_hosts().check(weights, hvd.rank())
    print("the weights are right")


def bytes_on_the_links(hvd, action):
    """What all hosts send during it."""

    def sent():
        hvd.barrier()
        return psutil.net_io_counters(pernic=True)[CABLE].bytes_sent * (hvd.local_rank() == 0)

    before = sent()
    action()
    return sum(hvd.allgather_object(sent() - before))
