"""Collectives on Python objects.

Opening a pickle runs code, and Gloo and MPI take data from anyone who can reach their ports. So in
a job that has a secret, each pickle ends with an HMAC, which is checked before it is opened.
"""

from __future__ import annotations

import hmac
import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
from numpy.typing import NDArray

from hvdbind.common import job, validation
from hvdbind.common.collectives import Call, run
from hvdbind.common.process_sets import ProcessSet, own_members
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Framework
from hvdbind.contract.ops import ALLGATHER, BROADCAST, name_ranks

UNPICKLABLE = -1  # sent in place of a length, so that the peers fail too and do not wait
SIGNATURE_BYTES = 32


def broadcast_object(
    framework: Framework, obj: Any, root_rank: int, name: str | None, process_set: ProcessSet
) -> Any:
    call = Call(BROADCAST, name, process_set, root_rank=root_rank)
    is_root = job.current().place.rank == root_rank
    data, lengths = _announce(framework, call, obj if is_root else None)
    _check_pickled([validation.parse_root(root_rank, own_members(process_set))], lengths)
    data = _exchange(framework, call, "data", data if is_root else np.empty(lengths[0], np.uint8))
    return obj if is_root else _unpickle(data, root_rank)


def allgather_object(
    framework: Framework, obj: Any, name: str | None, process_set: ProcessSet
) -> list[Any]:
    call = Call(ALLGATHER, name, process_set)
    data, lengths = _announce(framework, call, obj)
    senders = list(own_members(process_set).ranks)
    _check_pickled(senders, lengths)
    gathered = _exchange(framework, call, "data", data)
    return list(map(_unpickle, np.split(gathered, np.cumsum(lengths)[:-1]), senders))


def _pickle(obj: Any) -> NDArray[Any]:
    file = io.BytesIO()
    cloudpickle.dump(obj, file)
    if secret := job.connected().engine.secret:
        file.write(_signature(secret, file.getbuffer()))
    return np.frombuffer(file.getbuffer(), np.uint8)


def _unpickle(data: NDArray[Any], sender: int) -> Any:
    if secret := job.connected().engine.secret:
        data, signature = data[:-SIGNATURE_BYTES], data[-SIGNATURE_BYTES:].tobytes()
        if not hmac.compare_digest(signature, _signature(secret, data.data)):
            raise HorovodInternalError(
                f"The object from rank {sender} is not signed with this job's secret, so it was "
                "not opened. Check that the ranks make the same calls, and have the same "
                "HVDBIND_SECRET if any. If they do, it was altered on the network."
            )
    return pickle.loads(data.data)


def _signature(secret: str, pickled: memoryview) -> bytes:
    """The prefix keeps a proof from a connection's handshake from passing as one."""
    signer = hmac.new(secret.encode(), b"pickle", "sha256")
    signer.update(pickled)
    return signer.digest()


def _announce(framework: Framework, call: Call, obj: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """Pickles the object and exchanges lengths."""
    try:
        data = _pickle(obj)
    except Exception:
        _exchange(framework, call, "length", np.array([UNPICKLABLE], np.int64))
        raise
    return data, _exchange(framework, call, "length", np.array([data.size], np.int64))


def _check_pickled(senders: list[int], lengths: NDArray[Any]) -> None:
    if failed := [rank for rank, length in zip(senders, lengths) if length == UNPICKLABLE]:
        raise HorovodInternalError(f"The object could not be pickled on {name_ranks(failed)}.")


def _exchange(framework: Framework, call: Call, part: str, array: NDArray[Any]) -> NDArray[Any]:
    call = call._replace(name=call.name and f"{call.name}.{part}")
    in_place = call.kind == BROADCAST  # since the array is ours, and may be large
    (result,) = run(framework, call, [framework.from_numpy(array)], in_place)
    return np.asarray(framework.to_numpy(result))
