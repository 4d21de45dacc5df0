"""Tells whether an optimizer's step can be divided among ranks, and how finely."""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import optimizer as torch_optimizer

from hvdbind.torch.parameters import parameters_of

# torch's own optimizers, by what one weight's step depends on.
_BY_ELEMENT = (
    *("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
)
_BY_PARAMETER = ("Adafactor", "Muon", "SparseAdam")
SCALARS = ("step", "eta", "mu", "mu_product")  # the state of the first kind that is not by element

_TRIAL_STEPS = 8
_TRIAL_LENGTH = 4  # of each dimension


def steps_by_element(optimizer: Any, own_class: type) -> bool:
    """False if only whole parameters can be dealt out. Raises if not even those can."""
    name = own_class.__name__
    refuse_hooks(vars(optimizer))
    if any(map(is_lazy, parameters_of(optimizer.param_groups))):
        raise ValueError(
            "shard_state needs the sizes of the parameters, and some are lazy. Run the model once "
            "before you wrap its optimizer."
        )
    if _is_one_of(own_class, _BY_ELEMENT):
        return True
    if _is_one_of(own_class, _BY_PARAMETER):
        return False
    if issubclass(own_class, torch.optim.LBFGS):
        raise refusal(name, "searches along all parameters at once")
    try:
        is_separable = _passes_trial(optimizer, own_class)
    except Exception as error:
        raise refusal(name, f"failed in a trial on small parameters ({error!r})") from error
    if not is_separable:
        raise refusal(name, "stepped a parameter differently when it had that one alone")
    return False


def refusal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"shard_state needs an optimizer that treats its parameters one by one, and {name} "
        f"{reason}. Leave shard_state out, or use an optimizer such as torch.optim.AdamW."
    )


def refuse_hooks(attributes: Mapping[str, Any]) -> None:
    """Takes an optimizer's attributes. The hook of torch's profiler reads no weights."""
    hooks = chain.from_iterable(
        [
            *attributes.get(f"_optimizer_step_{moment}_hooks", {}).values(),
            *getattr(torch_optimizer, f"_global_optimizer_{moment}_hooks").values(),
        ]
        for moment in ("pre", "post")
    )
    if any(not getattr(hook, "__module__", "").startswith("torch.") for hook in hooks):
        raise ValueError(
            "shard_state cannot run an optimizer's step hooks, which would see only one rank's "
            "share of the parameters. Call that code before or after optimizer.step()."
        )


def methods_on_state(own_class: type) -> list[str]:
    """Those that an optimizer adds and that use its state, as the `eval` of a schedule-free one."""
    return [
        name
        for name in dir(own_class)
        if not (name.startswith("_") or hasattr(torch.optim.Optimizer, name))
        and inspect.isfunction(method := inspect.getattr_static(own_class, name))
        and inspect.isfunction(inspect.unwrap(method))
        and "state" in inspect.unwrap(method).__code__.co_names
    ]


def _is_one_of(own_class: type, names: tuple[str, ...]) -> bool:
    """A subclass counts if it has no method of its own but a constructor."""
    known = [getattr(torch.optim, name, None) for name in names]
    for each in own_class.__mro__:
        if each in known:
            return True
        methods = (name for name, value in vars(each).items() if inspect.isfunction(value))
        # torch gives every class a `step` that runs the hooks.
        if set(methods) - {"__init__", "step"} or _has_own_step(each):
            return False
    return False


def _has_own_step(kind: type) -> bool:
    inherited = (vars(each)["step"] for each in kind.__mro__[1:] if "step" in vars(each))
    own = vars(kind).get("step")
    return bool(own and inspect.unwrap(own) not in map(inspect.unwrap, inherited))


# The trial of an optimizer that we do not know, on small parameters of each kind that it has.


def _passes_trial(optimizer: Any, own_class: type) -> bool:
    together = _train_copy(optimizer, own_class, None)
    return all(
        torch.allclose(_train_copy(optimizer, own_class, number)[number], weights, 1e-6, 0)
        for number, weights in enumerate(together)
    )


def _train_copy(optimizer: Any, own_class: type, only: int | None) -> list[Tensor]:
    """How its parameters have moved. As on a rank, `only` is then the one that its groups show."""
    generator = torch.Generator("cpu").manual_seed(0)

    def draw(like: Tensor) -> Tensor:
        shape = (_TRIAL_LENGTH,) * like.dim()
        return torch.randn(shape, generator=generator, device="cpu").to(like.device, like.dtype)

    groups = []
    for group in optimizer.param_groups:
        kinds = {(p.dim(), p.dtype, p.device): p for p in group["params"] if p.requires_grad}
        options = copy.deepcopy({name: group[name] for name in group if name != "params"})
        # A schedule may have begun at 0, with which no step would show anything.
        options.update({"lr": group["lr"] + 0.01} if group.get("lr") == 0 else {})
        small = [torch.nn.Parameter(draw(like)) for like in [*kinds.values()] * 2]
        groups.append({**options, "params": small})
    parameters = parameters_of(groups)
    starts = [parameter.detach().clone() for parameter in parameters]
    for group in groups if only is not None else ():
        group["params"] = [p for p in group["params"] if p is parameters[only or 0]]
    trial = _copy_with(optimizer, own_class, groups)
    cards = {parameter.device for parameter in parameters if parameter.is_cuda}
    with torch.random.fork_rng(devices=cards):
        for step in range(_TRIAL_STEPS):
            for number, parameter in enumerate(parameters):
                # Some are large enough to be clipped, and some too small for that.
                parameter.grad = draw(parameter) * 10.0 ** ((number + step) % 5 - 2)
            trial.step()
    return [parameter.detach() - start for parameter, start in zip(parameters, starts)]


def _copy_with(optimizer: Any, own_class: type, groups: list[dict[str, Any]]) -> Any:
    """It has the optimizer's own attributes, and neither its state nor its parameters."""
    trial: Any = object.__new__(own_class)
    left_out = ("state", "param_groups", "step", "_hvdbind", "_parameter_names", "process_set")
    attributes = {name: each for name, each in vars(optimizer).items() if name not in left_out}
    memo = {id(parameter): None for parameter in parameters_of(optimizer.param_groups)}
    vars(trial).update(
        copy.deepcopy(attributes, memo), state=defaultdict(dict), param_groups=groups
    )
    return trial
