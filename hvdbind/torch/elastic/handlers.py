"""How each kind of object in a TorchState is saved, restored and synced, always in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils.hooks import unserializable_hook

from hvdbind.common.basics import rank
from hvdbind.common.own_saves import Saver
from hvdbind.common.process_sets import global_process_set
from hvdbind.contract.ops import Average, Sum
from hvdbind.torch import gradients
from hvdbind.torch.elastic.attributes import Attributes
from hvdbind.torch.elastic.sampler import ElasticSampler
from hvdbind.torch.functions import EXTRA_STATE, broadcast_optimizer_state, broadcast_tensors
from hvdbind.torch.mpi_ops import allreduce, broadcast_object, grouped_allreduce
from hvdbind.torch.optimizer import steps_of
from hvdbind.torch.optimizer_state import Contents, WholeState
from hvdbind.torch.parameters import parameters_of, shape_of
from hvdbind.torch.snapshots import LiveTensors, Snapshot
from hvdbind.torch.wrappers import nested_optimizers


def _nothing_live() -> LiveTensors:
    return LiveTensors({})


class StateHandler(Saver):
    """Saves, restores and syncs one object, in place."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        """Keeps a copy of the object's state."""
        raise NotImplementedError

    def restore(self) -> None:
        """Returns the object to the state that was last saved."""
        raise NotImplementedError

    def sync(self) -> None:
        """Gives the object the state that it has on rank 0. Every rank calls it."""
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        """Takes another object in its place, and saves that."""
        self.value = value
        self.save()

    def _export(self, links: LiveTensors) -> dict[str, Any]:
        """What our own `save` has just kept, for a write to disk. `links` are the state's."""
        return {}

    def _import(self, stored: dict[str, Any], links: LiveTensors) -> None:
        """Makes that the last commit."""


class StateDictHandler(StateHandler):
    """For anything with `state_dict` and `load_state_dict`, such as a scheduler or a GradScaler."""

    # A `state_dict` may refer to the other objects of the state, which must not be copied.
    links: Callable[[], LiveTensors] = staticmethod(_nothing_live)

    def __init__(self, value: Any) -> None:
        self.set_value(value)

    def save(self) -> None:
        self._saved: Any = self.links().save(self._read())

    def restore(self) -> None:
        self._write(self.links().load(self._saved))

    def sync(self) -> None:
        self._write(self.links().share(self._read()))

    def _export(self, links: LiveTensors) -> dict[str, Any]:
        """A subclass may have a `save` of its own."""
        saved = vars(self).get("_saved")
        return {"saved": links.to_stored(saved)} if isinstance(saved, Snapshot) else {}

    def _import(self, stored: dict[str, Any], links: LiveTensors) -> None:
        if "saved" in stored:
            self._saved = links.from_stored(stored["saved"])

    def _read(self) -> Any:
        return self.value.state_dict()

    def _write(self, state: Any) -> None:
        self.value.load_state_dict(state)


class GeneratorHandler(StateDictHandler):
    def _read(self) -> Any:
        return self.value.get_state()

    def _write(self, state: Any) -> None:
        self.value.set_state(state)


class ParameterHandler(StateHandler):
    """For a parameter that is in none of the state's models."""

    def __init__(self, parameter: torch.nn.Parameter) -> None:
        self.set_value(parameter)

    def save(self) -> None:
        self._saved = self.value.detach().clone()

    def restore(self) -> None:
        self.value.detach().copy_(self._saved)
        self.value.grad = None

    def sync(self) -> None:
        broadcast_tensors([(None, self.value)], 0, global_process_set)

    def _export(self, links: LiveTensors) -> dict[str, Any]:
        return {"weights": self._saved}

    def _import(self, stored: dict[str, Any], links: LiveTensors) -> None:
        self._saved = stored["weights"]


class SamplerStateHandler(StateDictHandler):
    def __init__(self, sampler: ElasticSampler) -> None:
        super().__init__(sampler)

    def sync(self) -> None:
        if isinstance(self.value, ElasticSampler):  # the ranks must deal from one order
            self.value.seed = broadcast_object(self.value.seed)
        super().sync()

    def _export(self, links: LiveTensors) -> dict[str, Any]:
        return {**super()._export(links), "seed": getattr(self.value, "seed", None)}

    def _import(self, stored: dict[str, Any], links: LiveTensors) -> None:
        super()._import(stored, links)
        if isinstance(self.value, ElasticSampler):  # the program may have drawn another
            self.value.seed = stored["seed"]


class LoaderHandler(StateHandler):
    """A DataLoader has no state but that of its parts, which have handlers of their own."""

    def save(self) -> None: ...

    def restore(self) -> None: ...

    def sync(self) -> None: ...


class ModelStateHandler(StateDictHandler):
    _attributes: Attributes | None = None  # none in a state that version 0.1 pickled
    _lazy: Sequence[str] = ()

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)

    def set_value(self, value: Any) -> None:
        self._attributes = None
        super().set_value(value)

    def save(self) -> None:
        self._attributes = self._attributes or Attributes(self.value)
        self._attributes.save()
        self._flags = read_flags(self.value)
        state = self._read()
        self._lazy = [name for name, value in state.items() if is_lazy(value)]
        state.update(dict.fromkeys(self._lazy))  # which have no values to copy
        self._saved = deepcopy(state)

    def restore(self) -> None:
        extras = {name: value for name, value in self._saved.items() if name.endswith(EXTRA_STATE)}
        fit_shapes(self.value, _shapes(self._saved))
        self._write(self._with_lazy_values())
        self._saved.update(deepcopy(extras))  # the module may have kept those
        for parameter in self.value.parameters():
            parameter.grad = None  # those of the step that failed
        if self._attributes:
            self._attributes.restore()
            write_flags(self.value, self._flags)

    def note_changes(self) -> None:
        if self._attributes:
            self._attributes.note_changes()

    def sync(self) -> None:
        if self._attributes is None:
            self.save()
        assert self._attributes
        is_behind = self._attributes.sync()
        fit_shapes(self.value, broadcast_object(_shapes(self._read())))
        state = self._read()
        tensors = {n: v for n, v in state.items() if _is_tensor(n, v)}
        broadcast_tensors(list(tensors.items()), 0, global_process_set)
        others = {name: value for name, value in state.items() if name not in tensors}
        live = LiveTensors(dict(self.value.named_parameters()))
        others, flags = live.share((others, read_flags(self.value)))
        if rank():
            state.update(others)
            self._write(state)  # a hook may have given copies of the tensors
            write_flags(self.value, flags, even_evaluation=is_behind)

    def _export(self, links: LiveTensors) -> dict[str, Any]:
        if not self._attributes:  # a subclass has a `save` of its own
            return {}
        weights = {name: each for name, each in self._saved.items() if _is_tensor(name, each)}
        rest = copy(self._saved)  # with the versions of the modules
        rest.update(dict.fromkeys(weights))
        return {
            "weights": weights,
            "rest": links.to_stored(links.save(rest)),
            "lazy": self._lazy,
            "flags": tuple(self._flags),
            "attributes": self._attributes.export(),
        }

    def _import(self, stored: dict[str, Any], links: LiveTensors) -> None:
        if self._attributes and stored:
            self._saved = links.open(links.from_stored(stored["rest"]))
            self._saved.update(stored["weights"])
            self._lazy, self._flags = stored["lazy"], Flags(*stored["flags"])
            self._attributes.take(stored["attributes"])

    def _with_lazy_values(self) -> Any:
        """A module that has first run since the commit cannot be lazy again, so it starts anew."""
        for path in dict.fromkeys(name.rpartition(".")[0] for name in self._lazy):
            if hasattr(module := self.value.get_submodule(path), "reset_parameters"):
                module.reset_parameters()
        now, saved = self.value.state_dict(), copy(self._saved)
        saved.update({name: now[name] for name in self._lazy})
        return saved


def _is_tensor(name: str, value: object) -> bool:
    is_dense = isinstance(value, Tensor) and not (value.is_sparse or value.is_quantized)
    return is_dense and not name.endswith(EXTRA_STATE)


def _shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {name: shape_of(value) for name, value in state.items() if _is_tensor(name, value)}


class _HalfStep(NamedTuple):
    means: dict[int, Tensor]  # by the index of the parameter
    is_complete: bool  # whether no further pass could have been added


class OptimizerStateHandler(StateDictHandler):
    """It also keeps the gradients of a commit that comes after a pass and before its step."""

    _whole: WholeState | None = None  # none in a state that version 0.1 pickled
    _half_step: _HalfStep | None = None
    _first_passes: int | None = None

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)

    def average_over_ranks(self) -> None:
        """Collective. A mean stands for what each rank has summed, whichever ranks go on."""
        steps, self._half_step = steps_of(self.value), None
        if not steps.arguments:
            return
        process_set = steps.technique.rule.process_set
        if process_set.process_set_id is None or not process_set.included():
            return
        steps.technique.before_commit()
        parameters = parameters_of(self.value.param_groups)
        is_under_way = steps.is_under_way
        own = [is_under_way and gradients.real_gradient(p) is not None for p in parameters]
        flags = torch.tensor([*own, steps.awaits_its_step], dtype=torch.int32, device="cpu")
        counts = allreduce(flags, name="half step", op=Sum, process_set=process_set)
        if used := counts[:-1].nonzero().flatten().tolist():
            sums = [gradients.dense_gradient(parameters[index]).detach() for index in used]
            means = grouped_allreduce(sums, name="half sums", op=Average, process_set=process_set)
            self._half_step = _HalfStep(dict(zip(used, means)), bool(counts[-1]))

    def save(self) -> None:
        self._whole, self._saved_passes = WholeState(self.value), self._passes()
        self._first_passes = self._first_passes or self._saved_passes
        self._saved = self._whole.live().save(self._contents(self._whole))
        self._saved_half_step, self._half_step = self._half_step, None

    def _contents(self, whole: WholeState) -> Contents:
        return whole.read()

    def restore(self) -> None:
        self._drop_gradients()
        if self._whole is None:
            super().restore()
        else:
            self._whole.roll_back(self._whole.live().load(self._saved))
            self._resume(self._saved_passes, self._saved_half_step)

    def sync(self) -> None:
        self._catch_up_on_groups()
        broadcast_optimizer_state(self.value, root_rank=0)
        # A number of passes that the program has not changed may be the rank's own.
        passes = self._passes() if self._passes() != self._first_passes else None
        passes, half_step = WholeState(self.value).live().share((passes, self._half_step))
        if self._half_step:
            self._drop_gradients()
        self._resume(passes, half_step)

    def _export(self, links: LiveTensors) -> dict[str, Any]:
        """Its parameters go by their names in the state, as it may have been given more since."""
        if self._whole is None:  # a subclass has a `save` of its own
            return {}
        parameters, half_step = self._whole.parameters, self._saved_half_step
        are_named = all(parameter in links for parameter in parameters)
        return {
            "parameters": links.save(parameters if are_named else None).outline,
            "saved": self._whole.live().to_stored(self._saved),
            "passes": self._saved_passes if self._saved_passes != self._first_passes else None,
            "half step": half_step and tuple(half_step),
        }

    def _import(self, stored: dict[str, Any], links: LiveTensors) -> None:
        if stored:
            self._whole = WholeState(self.value, links.open(Snapshot(stored["parameters"], [])))
            self._saved = self._whole.live().from_stored(stored["saved"])
            self._saved_passes = stored["passes"] or self._first_passes
            self._saved_half_step = stored["half step"] and _HalfStep(*stored["half step"])

    def _catch_up_on_groups(self) -> None:
        """A new worker lacks the groups that the program has added, as it unfroze layers."""
        live, steps = self.links(), steps_of(self.value)
        own = [group["params"] for group in self.value.param_groups]
        are_named = all(parameter in live for parameters in own for parameter in parameters)
        for parameters in live.share(own if are_named else [])[len(own) :]:
            self.value.add_param_group({"params": parameters})
        if not steps.pending:
            steps.start_over()  # so that all ranks put the added parameters in the same buckets

    def _drop_gradients(self) -> None:
        for parameter in parameters_of(self.value.param_groups):
            parameter.grad = None
        steps_of(self.value).start_over()

    def _passes(self) -> int | None:
        arguments = steps_of(self.value).arguments
        return arguments.passes if arguments else None

    def _resume(self, passes: int | None, half_step: _HalfStep | None) -> None:
        for optimizer in nested_optimizers(self.value) if passes else ():
            if "_hvdbind" in vars(optimizer):
                optimizer.set_backward_passes_per_step(passes)
        self._half_step, parameters = half_step, parameters_of(self.value.param_groups)
        for index, mean in half_step.means.items() if half_step else ():
            parameters[index].grad = torch.empty_like(parameters[index]).copy_(mean)
        if half_step:
            steps_of(self.value).assume_a_pass()
        if half_step and half_step.is_complete:
            _drop_at_the_next_pass([parameters[index] for index in half_step.means])


def _drop_at_the_next_pass(parameters: list[Tensor]) -> None:
    """The program could only step with these gradients, so a pass means that it starts again."""

    def drop(_: Tensor) -> None:
        while hooks:
            hooks.pop().remove()
            parameters.pop().grad = None

    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    hooks = [parameter.register_hook(unserializable_hook(drop)) for parameter in parameters]


# A model's flags and the shapes of its tensors, which `load_state_dict` does not set.


class Flags(NamedTuple):
    """By the names of the modules and parameters."""

    training: dict[str, bool]
    requires_grad: dict[str, bool]


def read_flags(model: Module) -> Flags:
    return Flags(
        {name: module.training for name, module in model.named_modules()},
        {name: parameter.requires_grad for name, parameter in model.named_parameters()},
    )


def write_flags(model: Module, flags: Flags, even_evaluation: bool = False) -> None:
    # After a commit during evaluation, the program's own `train()` would be skipped on its return.
    for name, module in model.named_modules() if flags.training[""] or even_evaluation else ():
        module.training = flags.training.get(name, module.training)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = flags.requires_grad.get(name, parameter.requires_grad)


def fit_shapes(model: Module, shapes: Mapping[str, Any]) -> None:
    """Materialises lazy tensors, and resizes buffers such as a queue, ahead of a load."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if (shape := shapes.get(name)) is None:
            continue
        if is_lazy(tensor):
            tensor.materialize(shape)
        elif tensor.shape != shape and not isinstance(tensor, torch.nn.Parameter):
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, tensor.new_empty(shape))
