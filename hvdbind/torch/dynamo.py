"""All that the binding needs of `torch.compile`'s private names.

On a torch whose internals we do not know, every collective ends the graph and runs eagerly.
"""

from __future__ import annotations

import inspect
import sys
from functools import cache, reduce
from typing import Any, Callable, TypeVar, cast

import torch

from hvdbind.common.extension import KNOWN_INTERNALS

F = TypeVar("F", bound=Callable[..., Any])

IS_SUPPORTED = torch.__version__ in KNOWN_INTERNALS["torch"]

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", bool)
_count_function_modes = torch._C._len_torch_function_stack
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_making_fx() -> bool:
    """Whether this thread is inside `make_fx` or `torch.export`."""
    if not (_count_function_modes() or _count_dispatch_modes()):
        return False  # in a tenth of the time
    if not (tracer := sys.modules.get("torch.fx.experimental.proxy_tensor")):
        return False
    # The public name came with torch 2.5. Neither is there while another thread imports the module.
    find = vars(tracer).get("get_proxy_mode") or vars(tracer).get("get_innermost_proxy_mode")
    return bool(find and find())


def eager_only(function: F) -> F:
    """The compiler ends its graph at this function, and traces nothing that it calls."""
    if not IS_SUPPORTED:
        return cast(F, torch.compiler.disable(function))
    # That wrapper would slow every eager call, and take seconds to import.
    frames = torch._C._dynamo.eval_frame
    with_its_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, with_its_callees)
    vars(function)["_torchdynamo_disable"] = True
    return function


def end_graph(reason: str) -> None:
    """While compiling. With `fullgraph=True` that is an error, which gives the reason."""
    torch._dynamo.graph_break(msg=reason)


def leave_alone(*functions: Callable[..., Any]) -> None:
    """Applies `eager_only` to each, in the module or the class that defines it."""
    for function in functions:
        *classes, name = function.__qualname__.split(".")
        owner = reduce(getattr, classes, sys.modules[function.__module__])
        setattr(owner, name, eager_only(function))


def leave_methods_alone(owner: type) -> None:
    """Applies `eager_only` to the public methods of a class, with those that it inherits."""
    for name, method in inspect.getmembers(owner, inspect.isfunction):
        if not name.startswith("_"):
            setattr(owner, name, eager_only(method))


def ordered_op(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """A custom op that the compiler neither drops, merges nor moves past another."""
    from torch._library.effects import EffectType

    op = torch.library.custom_op(f"hvdbind::{name}", run, mutates_args=(), schema=schema)
    op.register_effect(EffectType.ORDERED)

    @op.register_fake
    def describe(*arguments: Any) -> Any:
        _order_in_inductor(op._opoverload)  # only now, since importing Inductor takes seconds
        return fake(*arguments)

    return op


@cache
def _order_in_inductor(op: Any) -> None:
    """Its scheduler ignores an ordered effect, and moves ops to save memory."""
    from torch._inductor import ir, lowering, virtualized

    def lower(*arguments: Any) -> Any:
        graph = virtualized.V.graph
        results = lowering.fallback_handler(op, add_to_fallback_set=False)(*arguments)
        call = next(node for node in graph.operations[::-1] if isinstance(node, ir.FallbackKernel))
        if previous := vars(graph).get("hvdbind_latest"):
            graph.additional_buffer_deps[call.get_operation_name()].add(previous)
        vars(graph)["hvdbind_latest"] = call.get_name()
        return results

    lowering.lowerings[op] = lower
