"""Keras's forms of the collectives, which take any value that converts to a tensor."""

from __future__ import annotations

from typing import Any

from hvdbind.common.compression import NoneCompressor
from hvdbind.contract.ops import Average, Sum
from hvdbind.keras.distribution import distribution_of
from hvdbind.keras.library import backend, keras
from hvdbind.keras.optimizer import DistributedOptimizer


def allreduce(
    value: Any,
    name: str | None = None,
    average: bool | None = True,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    op: int | None = None,
    compression: Any = NoneCompressor,
) -> Any:
    """Returns the ranks' reduction of `value`, which is converted to a tensor.

    `average` chooses between Average and Sum, unless `op` is given. The other arguments and the
    errors are those of the backend's `allreduce`.
    """
    if op is None:
        op = Average if average or average is None else Sum
    scales = {"prescale_factor": prescale_factor, "postscale_factor": postscale_factor}
    return _run("allreduce", value, name=name, op=op, compression=compression, **scales)


def allgather(value: Any, name: str | None = None) -> Any:
    """Returns the ranks' values joined by their rows, as the backend's `allgather` does."""
    return _run("allgather", value, name=name)


def broadcast(value: Any, root_rank: int, name: str | None = None) -> Any:
    """Returns the `value` of the global rank `root_rank`, as the backend's `broadcast`."""
    return _run("broadcast", value, root_rank=root_rank, name=name)


def reducescatter(value: Any, name: str | None = None, op: int = Average) -> Any:
    """Returns this rank's rows of the reduction of `value`, as the backend's `reducescatter`."""
    return _run("reducescatter", value, name=name, op=op)


def _run(collective: str, value: Any, **options: Any) -> Any:
    return backend.evaluate(getattr(backend.hvd, collective)(backend.as_tensor(value), **options))


def broadcast_global_variables(root_rank: int) -> None:
    """Gives a TF1 graph's variables the values of `root_rank`. Raises RuntimeError outside TF1."""
    if not hasattr(backend.hvd, "broadcast_global_variables"):
        raise RuntimeError("Only TF1 has global variables. Use BroadcastGlobalVariablesCallback.")
    backend.evaluate(backend.hvd.broadcast_global_variables(root_rank))


def load_model(
    filepath: Any,
    custom_optimizers: list[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = NoneCompressor,
    legacy_opts: bool = False,
    *,
    sync_hosts_every: int | None = None,
    outer_lr: float = 1.0,
    outer_momentum: float = 0.0,
) -> Any:
    """Loads a model, and makes its optimizer distributed with its state intact.

    `legacy_opts` has no effect: whichever kind of optimizer the file holds is wrapped.

    `custom_optimizers` and `custom_objects` supply the classes that the file at `filepath` names,
    and the other arguments are those of `DistributedOptimizer`, which no file holds. With
    `sync_hosts_every`, the hosts go on with the round and the momentum of a ".keras" file. Returns
    the model.
    """
    known = {**{cls.__name__: cls for cls in custom_optimizers or ()}, **(custom_objects or {})}
    model = keras.models.load_model(filepath, custom_objects=known)
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not distribution_of(optimizer):
        DistributedOptimizer(
            optimizer, compression=compression, sync_hosts_every=sync_hosts_every,
            outer_lr=outer_lr, outer_momentum=outer_momentum,
        )  # fmt: skip
        if sync_hosts_every and str(filepath).endswith(".keras"):
            model.load_weights(filepath)  # for the outer optimizer, which has only now been made
    return model
