"""All that the binding needs of JAX's private names: an effect that keeps ops in order.

JAX hears of it only when the first op is traced. On a JAX whose internals we do not know, an op is
an ordered `io_callback`, which is slower and has no gradient under `remat`.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import jax
from jax.experimental import io_callback
from jax.extend.core import Effect, Primitive, get_opaque_trace_state
from jax.interpreters import mlir

from hvdbind.common import job
from hvdbind.common.extension import KNOWN_INTERNALS
from hvdbind.xla import ffi

_IS_SUPPORTED = jax.__version__ in KNOWN_INTERNALS["jax"]
_IN_HOST_MEMORY = ("cpu",)

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


class _Communication(Effect):
    """JAX threads one token through all ops with this effect, across jitted functions too."""


_EFFECT = _Communication()


def is_tracing() -> bool:
    return bool(get_opaque_trace_state() != _EAGER)


def ordered_primitive(name: str) -> Any:
    """One that runs its `instruction`, and whose `results` are ShapedArrays."""
    effects = _own_effects if _IS_SUPPORTED else _callback_effects
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(lambda *_, results, **__: (results, effects()))
    mlir.register_lowering(primitive, _lower if _IS_SUPPORTED else mlir.lower_fun(_call_back))
    return primitive


def _run_on_host(instruction: str, results: Any, *arrays: Any) -> tuple[Any, ...]:
    try:
        return tuple(ffi.run_on_arrays(instruction, arrays, results))
    except Exception as error:
        raise RuntimeError(f"{ffi.ERROR_PREFIX}{error}") from error


def _call_back(*arrays: Any, instruction: str, results: Any, **_: Any) -> Any:
    wanted = tuple(jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results)
    return io_callback(partial(_run_on_host, instruction, wanted), wanted, *arrays, ordered=True)


@cache
def _callback_effects() -> Any:
    job.queues.append(jax.effects_barrier)
    return jax.make_jaxpr(lambda: io_callback(lambda: None, None, ordered=True))().effects


@cache
def _own_effects() -> Any:
    from jax._src import dispatch, effects

    for allowed in (
        effects.lowerable_effects,
        effects.ordered_effects,
        effects.control_flow_allowed_effects,
        effects.remat_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.partial_eval_kept_effects,
    ):
        allowed.add_type(_Communication)
    jax.ffi.register_ffi_target(ffi.TARGET, jax.ffi.pycapsule(ffi.HANDLER), platform="cpu")
    job.queues.append(partial(_wait_for_queued_ops, dispatch.runtime_tokens))
    _start_anew_after_errors(dispatch.runtime_tokens)
    return frozenset([_EFFECT])


def _wait_for_queued_ops(tokens: Any) -> None:
    """A jitted function returns before it has run. Raises if one has failed unnoticed."""
    if token := tokens.current_tokens.pop(_EFFECT, None):
        token.block_until_ready()


def _start_anew_after_errors(tokens: Any) -> None:
    """JAX would fail every later op with the same error, even once the program has seen it."""
    initialize = jax.errors.JaxRuntimeError.__init__

    def note(error: BaseException, *arguments: Any) -> None:
        initialize(error, *arguments)
        if ffi.ERROR_PREFIX in str(error):
            tokens.clear()

    jax.errors.JaxRuntimeError.__init__ = note


def _lower(context: Any, *operands: Any, instruction: str, **_: Any) -> list[Any]:
    in_place = all(platform in _IN_HOST_MEMORY for platform in context.module_context.platforms)
    emit = _call_in_place if in_place else _call_on_host
    token, *results = emit(context, context.tokens_in.get(_EFFECT), operands, instruction)
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_EFFECT: token})))
    return list(results)


def _call_in_place(context: Any, token: Any, operands: Any, instruction: str) -> Any:
    from jax._src.core import abstract_token

    # Gradients come first in an op with a rider, and nothing else needs them.
    count = len(context.avals_out)
    has_rider = len(context.avals_in) > count
    aliases = {index: index for index in range(1, count + 1) if has_rider}
    context = context.replace(
        avals_in=[abstract_token, *context.avals_in],
        avals_out=[abstract_token, *context.avals_out],
    )
    lowering = jax.ffi.ffi_lowering(
        ffi.TARGET, has_side_effect=True, operand_output_aliases=aliases
    )
    return lowering(context, token, *operands, instruction=instruction)


def _call_on_host(context: Any, token: Any, operands: Any, instruction: str) -> Any:
    """For other devices, whose arrays JAX copies to the host and back."""
    given, wanted = context.avals_in, context.avals_out
    call = partial(_run_on_host, instruction, wanted)
    results, token, _ = mlir.emit_python_callback(
        context, call, token, list(operands), given, wanted, has_side_effect=True
    )
    return [token, *results]
