"""The rule of `sync_hosts_every`, apart from any optimizer. Run it with --ranks 2+1 too."""

import pickle

import numpy as np
import pytest

from harness.local_steps import bytes_on_the_links, host_of
from harness.replicas import checking
from hvdbind.common.compression import NoneCompressor
from hvdbind.common.process_sets import (
    ProcessSet,
    global_process_set,
    host_process_set,
    restore_set,
    store_set,
)
from hvdbind.contract.ops import Adasum, Average, Max, Sum
from hvdbind.numpy.adapter import NUMPY
from hvdbind.training.hosts import HostCheck, HostRule, host_rule
from hvdbind.training.replicas import checksum
from hvdbind.training.rules import GradientRule

RULE = GradientRule(Average, 1, global_process_set, NoneCompressor, False)


@pytest.mark.parametrize(
    ("changes", "arguments", "words"),
    [
        *(({}, (every, 1, 0), "from 1 up") for every in (0, -1, 2.5, True, "4")),
        *(({}, (4, lr, 0), "outer_lr takes") for lr in (0, -1, np.nan, np.inf, None)),
        *(({}, (4, 1, momentum), "outer_momentum takes") for momentum in (1, -0.1, np.nan)),
        ({}, (None, 0.7, 0), "no effect without sync_hosts_every"),
        ({}, (None, 1, 0.9), "no effect without sync_hosts_every"),
        *(({"op": op}, (4, 1, 0), "Use hvd.Average") for op in (Adasum, Sum, Max)),
        ({"process_set": ProcessSet([0])}, (4, 1, 0), "cannot go with a process_set"),
    ],
)
def test_bad_arguments(changes, arguments, words):
    with pytest.raises(ValueError, match=words):
        host_rule(RULE._replace(**changes), *arguments)


@pytest.mark.native
def test_a_host_is_a_set_that_nobody_registers(hvd, slots):
    own = [r for r in range(hvd.size()) if host_of(r, slots) == host_of(hvd.rank(), slots)]
    for copy in (restore_set(store_set(host_process_set)), pickle.dumps(host_process_set)):
        copy = pickle.loads(copy) if isinstance(copy, bytes) else copy
        assert hvd.allgather(np.array([hvd.rank()]), process_set=copy).tolist() == own


@pytest.mark.engines("gloo")
def test_small_tensors_stay_within_their_host(hvd, slots):
    if len(slots) == 1:
        pytest.skip("there is no link")
    values = np.ones(4000)

    def reduce():
        for _ in range(10):
            total = hvd.allreduce(values, op=Sum, process_set=host_process_set)
            assert (total == hvd.local_size()).all()

    assert bytes_on_the_links(hvd, reduce) < values.nbytes


@pytest.mark.native
@pytest.mark.min_ranks(2)
@checking("error")
def test_what_the_ranks_must_agree_on(hvd):
    is_last = hvd.rank() == hvd.size() - 1
    last = f"on rank {hvd.size() - 1}"

    def agree(every=4, steps=4, anchor=1.0):
        anchors = [checksum("w", np.float32([anchor]))]
        HostCheck(HostRule(every, 0.7, 0.9), NUMPY).agree(steps, lambda: anchors)

    agree()
    with pytest.raises(hvd.HorovodInternalError, match=f"numbers of steps: 4 on .* and 3 {last}"):
        agree(steps=4 - is_last)
    with pytest.raises(hvd.HorovodInternalError, match=rf"and \(5, 0.7, 0.9\) {last}"):
        agree(every=4 + is_last)
    with pytest.raises(hvd.HorovodInternalError, match=f"replicas differ.*'w'.*another {last}"):
        agree(anchor=1.0 + is_last)
    if not is_last:
        with pytest.raises(hvd.HorovodInternalError, match=r"called join\(\) while others"):
            agree()
    hvd.join()
