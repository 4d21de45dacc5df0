"""What a copy or a file of a model carries, so that it never trains alone on each rank.

Keras copies by saving and loading, which gives a plain optimizer. So a copy gets a recipe for
wrapping it again. That is plain bytes in an attribute, and a pickle still opens without hvdbind.
A file gets a mark where Keras ignores one, which passes to the optimizer that is made from it.
"""

from __future__ import annotations

import pickle
from typing import Any

import cloudpickle

from hvdbind.common import job
from hvdbind.common.process_sets import restore_set, store_set
from hvdbind.keras.distribution import distribution_of, outer_of
from hvdbind.keras.variables import copy_of
from hvdbind.keras.wrapping import wrap
from hvdbind.training.rules import GradientRule, Options

RECIPE = "_hvdbind_recipe"
MARK = "hvdbind_distributed"


def _parts(owner: Any) -> tuple[Any, list[Any]]:
    """The optimizer and the weights of a model, or an optimizer that is copied by itself."""
    if hasattr(owner, "apply_gradients"):
        return owner, []
    return getattr(owner, "optimizer", None), list(owner.weights) if owner.built else []


def recipe_of(owner: Any) -> bytes | None:
    resume(owner)
    if not (distribution := distribution_of(getattr(owner, "optimizer", owner))):
        return None
    indices = {id(weight): index for index, weight in enumerate(_parts(owner)[1])}
    options, groups = distribution.options, distribution.options.groups
    if isinstance(groups, list):
        groups = [[indices[id(v)] for v in group if id(v) in indices] for group in groups]
    rule = {**options.rule._asdict(), "process_set": store_set(options.rule.process_set)}
    local = [indices.get(id(variable)) for variable in distribution.local_variables]
    local += [None] * distribution.lost_local_variables
    fields = {**options._asdict(), "rule": rule, "groups": groups}
    if outer := outer_of(_parts(owner)[0]):
        fields["outer"] = list(map(copy_of, outer.variables))
    return bytes(cloudpickle.dumps((fields, local)))


def follow(owner: Any, recipe: bytes | None) -> None:
    if not recipe:
        return
    optimizer, weights = _parts(owner)
    if optimizer is None or distribution_of(optimizer):
        return
    fields, local = pickle.loads(recipe)
    outer_state = fields.pop("outer", None)
    rule, groups = GradientRule(**fields["rule"]), fields["groups"]
    rule = rule._replace(process_set=restore_set(fields["rule"]["process_set"]))
    if isinstance(groups, list):
        groups = [[weights[index] for index in group if index < len(weights)] for group in groups]
    distribution = wrap(optimizer, Options(**{**fields, "rule": rule, "groups": groups}))
    if outer_state:  # a clone's optimizer is built, but has made no steps and takes no round
        outer_of(optimizer).load(outer_state if copy_of(optimizer.iterations) else [])
    found = [weights[index] for index in local if index is not None and index < len(weights)]
    for variable in found:
        distribution.add_local(variable)
    distribution.lost_local_variables = len(found) < len(local)


def resume(owner: Any) -> None:
    """Follows a recipe that a pickle has left in an attribute."""
    for holder in (owner, getattr(owner, "optimizer", None)):
        follow(owner, getattr(holder, "__dict__", {}).pop(RECIPE, None))


def refuse_training_alone(model: Any) -> None:
    has_peers = job.running and job.running.place.size > 1 and not job.running.inherited
    if has_peers and _was_distributed(getattr(model, "optimizer", None)):
        raise ValueError(
            "This model was saved with a DistributedOptimizer, but Keras's load_model gave it a "
            "plain one, so each rank would train alone. Open it with hvd.load_model, or call "
            "hvd.DistributedOptimizer(model.optimizer). To train alone, compile it with a new "
            "optimizer."
        )


def _was_distributed(optimizer: Any) -> bool:
    holders = optimizer, getattr(optimizer, "inner_optimizer", None)
    return any(getattr(holder, "__dict__", {}).get(MARK) for holder in holders)


def deserves_mark(model: Any) -> bool:
    optimizer = getattr(model, "optimizer", None)
    return bool(distribution_of(optimizer)) or _was_distributed(optimizer)


def mark(optimizer: Any) -> None:
    if hasattr(optimizer, "apply_gradients"):
        vars(optimizer)[MARK] = True


def is_marked(saved: Any) -> bool:
    """Files of 0.1 have no mark, but name a private module, which Keras's own never do."""
    if not isinstance(saved, dict):
        return False
    is_private = str(saved.get("module")).startswith(("keras.src.optim", "tf_keras.src.optim"))
    return MARK in saved or is_private or is_marked(saved.get("config", {}).get("inner_optimizer"))
