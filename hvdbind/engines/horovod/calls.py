"""What the calls of Horovod's three modules have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

from hvdbind.contract.engine import Request
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLGATHER, ALLTOALL, BROADCAST


class Part(NamedTuple):
    """As much of a request as one of Horovod's ops can take."""

    suffix: str  # for the name
    indices: list[int]


def parts_of(request: Request) -> list[Part]:
    """Horovod takes a group to be all of one type, and has no grouped broadcast."""
    groups: dict[object, list[int]] = {}
    for index, (dtype, _, device) in enumerate(request.specs):
        groups.setdefault(index if request.kind == BROADCAST else (dtype, device), []).append(index)
    return [Part(f".{group[0]}" * (len(groups) > 1), group) for group in groups.values()]


def call_part(
    find: Callable[[str], Any], request: Request, tensors: Sequence[Tensor], **options: Any
) -> Any:
    """Calls the function that `find` gives for a name such as "grouped_allreduce"."""
    if request.kind == BROADCAST:
        options["root_rank"] = request.root
    elif request.kind == ALLTOALL:
        options.setdefault("splits", list(request.splits))
    elif request.kind != ALLGATHER:
        options.update(
            op=request.op, prescale_factor=request.prescale, postscale_factor=request.postscale
        )
    if len(tensors) > 1:
        return find(f"grouped_{request.kind}")(list(tensors), **options)
    return find(request.kind)(tensors[0], **options)


def in_request_order(parts: list[Part], outputs: list[Any]) -> list[Tensor]:
    """`outputs` has what each part returned. An alltoall's received splits stay last."""
    flat = [
        o for output in outputs for o in (output if type(output) in (list, tuple) else [output])
    ]
    by_index = dict(zip((index for part in parts for index in part.indices), flat))
    return [by_index[index] for index in range(len(by_index))] + flat[len(by_index) :]


class Finished(NamedTuple):
    """The handle of an op whose results exist, or that the framework itself will see through."""

    results: list[Tensor]

    def poll(self) -> bool:
        return True

    def wait(self) -> list[Tensor]:
        return self.results
