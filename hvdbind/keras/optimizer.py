"""DistributedOptimizer for Keras 2 and 3."""

from __future__ import annotations

from typing import Any

from hvdbind.common.compression import NoneCompressor
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.ops import Average, Sum
from hvdbind.keras import hosts, patches
from hvdbind.keras.library import package_of
from hvdbind.keras.wrapping import wrap
from hvdbind.training.hosts import host_rule
from hvdbind.training.rules import GradientRule, Options, check_passes, resolve_groups, weights_of


def DistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    num_groups: int = 0,
    groups: Any = None,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
    scale_local_gradients: bool = True,
    *,
    sync_hosts_every: int | None = None,
    outer_lr: float = 1.0,
    outer_momentum: float = 0.0,
) -> Any:
    """Makes `optimizer` reduce its gradients over the ranks, and returns it with its state.

    `op` is Average or Sum. With Average, they are divided by `gradient_predivide_factor` before the
    sum and scaled back after it. `compression` shrinks dense gradients while they travel, and
    `sparse_as_dense` makes sparse ones dense. `groups` is a number of buckets or lists of the
    parameters in each, and `num_groups` is its older form. Only the members of `process_set` train
    together. `backward_passes_per_step` passes are summed locally before each reduction, and
    `average_aggregated_gradients` divides by their number. `device_dense` and `device_sparse` place
    the ops of the Horovod engine. With `scale_local_gradients`, the gradients of local variables
    are divided by the number of ranks. `name` has no effect: Horovod puts it in the names of its
    ops, and ours need none.

    With `sync_hosts_every`, gradients are averaged only within each host. After that many steps the
    hosts average the change in their weights, and apply it with the learning rate `outer_lr` and
    Nesterov's `outer_momentum`. That needs Keras 3. `sync_hosts()` on the result makes them do so
    at once, as the end of `fit` does. Every rank must call it, and without `sync_hosts_every` it
    does nothing. `register_local_var(variable)` on the result keeps that variable's gradient on its
    rank.

    A copied, cloned or unpickled model reduces with the same options in a process that imports
    hvdbind.keras, and has a plain optimizer elsewhere. Keras 3.0 cannot pickle a model, its copy is
    shallow and its clone is not compiled.

    Raises TypeError for something else than an optimizer, and ValueError for arguments that do not
    fit together.
    """
    rule = GradientRule(op, gradient_predivide_factor, process_set, compression, sparse_as_dense)
    options = Options(
        rule.check(), resolve_groups(num_groups, groups), (device_dense, device_sparse),
        scale_local_gradients, check_passes(backward_passes_per_step), average_aggregated_gradients,
        host_rule(rule, sync_hosts_every, outer_lr, outer_momentum),
    )  # fmt: skip
    return distribute(optimizer, options)


def PartialDistributedOptimizer(
    optimizer: Any,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = NoneCompressor,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = Average,
    groups: Any = None,
    process_set: ProcessSet = global_process_set,
    local_layers: Any = None,
    scale_local_gradients: bool = True,
) -> Any:
    """As `DistributedOptimizer`, but the gradients of `local_layers` stay on their rank.

    Those layers must be built.
    """
    weights = weights_of(local_layers)
    optimizer = DistributedOptimizer(
        optimizer, name, device_dense, device_sparse, compression, sparse_as_dense,
        gradient_predivide_factor, op, 0, groups, 1, False, process_set, scale_local_gradients,
    )  # fmt: skip
    for weight in weights:
        optimizer.register_local_var(weight)
    return optimizer


def distribute(optimizer: Any, options: Options) -> Any:
    keras = package_of(optimizer)
    if options.rule.op not in (Average, Sum):
        raise ValueError("With Keras, op currently only supports Average and Sum.")
    if options.passes > 1 and getattr(optimizer, "gradient_accumulation_steps", None):
        raise ValueError("Use backward_passes_per_step or gradient_accumulation_steps, not both.")
    if options.hosts:
        hosts.check_optimizer(optimizer)
    if "_hvdbind" in vars(optimizer):  # as in Horovod, one optimizer can serve as a model for two
        optimizer = type(optimizer).from_config(optimizer.get_config())
    wrap(optimizer, options)
    patches.patch_keras(keras)
    return optimizer
