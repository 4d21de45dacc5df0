"""Sharing parameters between ranks."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from hvdbind.common.basics import size
from hvdbind.contract.framework import Tensor
from hvdbind.mxnet.mpi_ops import allgather_object as allgather_object
from hvdbind.mxnet.mpi_ops import broadcast_
from hvdbind.mxnet.mpi_ops import broadcast_object as broadcast_object


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Overwrites `collect_params()`, or a Module's dict of arrays, with the root's.

    A parameter whose initialisation is deferred is broadcast when that happens.

    `root_rank` is the rank to copy from, and `prefix` goes before the names of the ops. The errors
    are those of `broadcast`.
    """
    if not isinstance(params, (dict, mx.gluon.ParameterDict)):
        raise ValueError(f"params must be a dict or a ParameterDict, not {type(params).__name__}.")
    if size() == 1:
        return
    for key, entry in params.items():
        name = f"{prefix or ''}{key}"
        try:
            is_parameter = isinstance(entry, mx.gluon.Parameter)
            _broadcast(entry.list_data() if is_parameter else [entry], root_rank, name)
        except mx.gluon.parameter.DeferredInitializationError:
            entry._init_impl = _LateBroadcast(entry, root_rank, name, vars(entry).get("_init_impl"))


def _broadcast(copies: list[Tensor], root_rank: int, name: str) -> None:
    """`copies` has the array on each of a parameter's devices."""
    broadcast_(copies[0], root_rank, name)
    for copy in copies[1:]:
        copies[0].copyto(copy)


class _LateBroadcast:
    """Stands in for the method that ends a parameter's deferred initialisation.

    `earlier` is the wrapper that it replaces, whose broadcast a peer may have started already.
    """

    def __init__(self, parameter: Any, root_rank: int, name: str, earlier: Any) -> None:
        self._parameter, self._root_rank, self._name = parameter, root_rank, name
        self._earlier = earlier

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the parameter has its own broadcast, which must not meet the original's."""
        vars(self).update(state, _name=f"{state['_name']}.copy")

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        parameter = self._parameter
        vars(parameter).pop("_init_impl", None)  # a later load or change of device is its own
        (self._earlier or parameter._init_impl)(*args, **kwargs)
        _broadcast(parameter.list_data(), self._root_rank, self._name)
