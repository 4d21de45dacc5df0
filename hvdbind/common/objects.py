"""Collectives on Python objects. Pickles pass only between the ranks of one job."""

from __future__ import annotations

import pickle
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from hvdbind.common import job, validation
from hvdbind.common.collectives import Call, run
from hvdbind.common.process_sets import ProcessSet, own_members
from hvdbind.contract.errors import HorovodInternalError, name_ranks
from hvdbind.contract.framework import Framework
from hvdbind.contract.ops import ALLGATHER, BROADCAST

UNPICKLABLE = -1  # sent in place of a length, so that the peers fail too and do not wait


def broadcast_object(
    framework: Framework, obj: Any, root_rank: int, name: str | None, process_set: ProcessSet
) -> Any:
    call = Call(BROADCAST, name, process_set, root_rank=root_rank)
    is_root = job.current().place.rank == root_rank
    data, lengths = _announce(framework, call, obj if is_root else None)
    _check_pickled([validation.parse_root(root_rank, own_members(process_set))], lengths)
    data = _exchange(framework, call, "data", data if is_root else np.empty(lengths[0], np.uint8))
    return obj if is_root else pickle.loads(data.data)


def allgather_object(
    framework: Framework, obj: Any, name: str | None, process_set: ProcessSet
) -> list[Any]:
    call = Call(ALLGATHER, name, process_set)
    data, lengths = _announce(framework, call, obj)
    _check_pickled(list(own_members(process_set).ranks), lengths)
    gathered = _exchange(framework, call, "data", data)
    return [pickle.loads(part.data) for part in np.split(gathered, np.cumsum(lengths)[:-1])]


def _announce(framework: Framework, call: Call, obj: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Pickles the object and exchanges lengths."""
    try:
        data = np.frombuffer(bytearray(cloudpickle.dumps(obj)), np.uint8)
    except Exception:
        _exchange(framework, call, "length", np.array([UNPICKLABLE], np.int64))
        raise
    return data, _exchange(framework, call, "length", np.array([data.size], np.int64))


def _check_pickled(senders: list[int], lengths: NDArray[Any]) -> None:
    if failed := [rank for rank, length in zip(senders, lengths) if length == UNPICKLABLE]:
        raise HorovodInternalError(f"The object could not be pickled on {name_ranks(failed)}.")


def _exchange(framework: Framework, call: Call, part: str, array: NDArray[Any]) -> NDArray[Any]:
    call = call._replace(name=call.name and f"{call.name}.{part}")
    return np.asarray(framework.to_numpy(run(framework, call, [framework.from_numpy(array)])[0]))
