"""Collectives under `jit_compile=True`, and what keeps one from being compiled."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, Callable, NamedTuple

import tensorflow as tf

from hvdbind.bootstrap import settings
from hvdbind.common.basics import engine_name
from hvdbind.common.collectives import Call
from hvdbind.common.extension import KNOWN_INTERNALS
from hvdbind.contract.engine import Submission
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, ALLTOALL
from hvdbind.tensorflow import naming
from hvdbind.tensorflow.tracing import is_compiled, is_saving_a_gradient, sizes_of
from hvdbind.xla import ffi
from hvdbind.xla.collectives import instruction, result_shapes

_causes: ContextVar[list[str] | None] = ContextVar("causes", default=None)


@contextmanager
def collecting_obstacles() -> Iterator[list[str]]:
    """For a caller that can do without XLA. Tracing goes on, and the list says why it must."""
    causes: list[str] = []
    token = _causes.set(causes)
    try:
        yield causes
    finally:
        _causes.reset(token)


def refuse(cause: str | None) -> None:
    """Raises if there is a cause and this code is being compiled."""
    if not (cause and is_compiled()):
        return
    if (causes := _causes.get()) is not None:
        causes.append(cause)
    elif not (engine_name() == "horovod" and settings.horovod_xla_ops()):
        raise ValueError(
            f"This collective cannot run under jit_compile=True: {cause}. Compile the computation "
            "as a function of its own and call the collective outside it, or pass "
            "jit_compile=False."
        )


def check(call: Call, tensors: Sequence[Tensor]) -> None:
    if not is_compiled():
        return
    refuse(obstacle())
    if call.splits is not None:
        refuse("XLA needs a result's shape beforehand, which an alltoall with splits lacks")
    if any(tensor.shape.rank is None for tensor in tensors):
        refuse("a tensor has an unknown number of dimensions, which tf.ensure_shape can supply")
    if call.kind in (ALLGATHER, ALLTOALL) and _causes.get() is not None and not _known_rows(call):
        refuse(f"the ranks may {call.kind} different numbers of rows, which XLA cannot express")


def is_on() -> bool:
    """Whether the next op is to be a call of our handler, and not one of our kernels."""
    return is_compiled() and not (_causes.get() or is_saving_a_gradient() or obstacle())


def with_rows(call: Call, rows: Sequence[Any]) -> Call:
    """For an allgather whose results' rows are known, though the ranks' parts may differ."""
    return call._replace(hints={"rows": rows})


def _known_rows(call: Call) -> Any:
    return call.hints.get("rows")


def node(call: Call, checked: Submission, tensors: Sequence[Tensor]) -> list[Tensor]:
    shapes = result_shapes(checked, list(map(sizes_of, tensors)), _known_rows(call))
    wanted = [Result(tensor.dtype, shape) for tensor, shape in zip(tensors, shapes)]
    in_place = call.kind == ALLREDUCE and call.hints.get("gradients", False)
    results = custom_call(
        instruction(checked, call.name, call.process_set), tensors, wanted, in_place
    )
    if call.kind == ALLTOALL:
        members = len(checked.members.ranks)
        results.append(tf.fill([members], shapes[0][0] // members))
    return results


# Our handler as a step of a function with `jit_compile=True`.
#
# All that this needs of TensorFlow's private names is here: the table of XLA's functions, an op
# that takes a StableHLO module, and the loader of saved functions. XLA hears of the handler only
# when a function needs it. The fence (naming.py) is the token that keeps the calls in order.

_VERSIONS = KNOWN_INTERNALS["tensorflow"]
_IS_SUPPORTED = tf.__version__ in _VERSIONS
_LIBRARY, _GET_API = "libtensorflow_cc.so.2", "_ZN3xla3ffi12GetXlaFfiApiEv"
_LACKS_API = f"XLA cannot call hvdbind in this build of TensorFlow {tf.__version__}"
_MODULE_VERSION = 9
_ELEMENTS = {
    "bool": "i1",
    "bfloat16": "bf16",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{f"complex{2 * bits}": f"complex<f{bits}>" for bits in (32, 64)},
}


class Result(NamedTuple):
    dtype: Any
    shape: Sequence[Any]  # integers, or scalar tensors that XLA can work out while it compiles


def obstacle() -> str | None:
    """Why this process cannot run a collective in compiled code, if it cannot."""
    if engine_name() == "horovod":
        return "the Horovod engine has no collectives for XLA on the CPU"
    if tf.config.get_visible_devices("GPU"):
        return "a GPU is visible, and hvdbind's collectives for XLA run only on the CPU"
    if not naming.has_program_order():
        return "a TF1 graph does not keep compiled collectives in order"
    if not _IS_SUPPORTED:
        return f"hvdbind's collectives for XLA need TensorFlow {_VERSIONS}, not {tf.__version__}"
    return None if _find_api() else _LACKS_API


@cache
def _find_api() -> Callable[[], int] | None:
    try:
        library = ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
        return ctypes.CFUNCTYPE(ctypes.c_void_p)((_GET_API, library))
    except (OSError, AttributeError):
        return None


@cache
def _register() -> None:
    get_api = _find_api()
    if not (get_api and ffi.register_handler(get_api(), b"Host")):
        raise RuntimeError(f"{_LACKS_API}. Install the official one.")


def _register_on_loading() -> None:
    """A saved function is not traced again, so nothing else would tell us that it needs XLA."""
    from tensorflow.python.saved_model import function_deserialization as loader

    load = loader.load_function_def_library

    @wraps(load)
    def load_and_register(library: Any, *args: Any, **kwargs: Any) -> Any:
        nodes = (node for function in library.function for node in function.node_def)
        if any(map(_calls_us, nodes)) and _find_api():
            _register()
        return load(library, *args, **kwargs)

    loader.load_function_def_library = load_and_register


def _calls_us(node: Any) -> bool:
    return node.op == "XlaCallModule" and f"@{ffi.TARGET}(".encode() in node.attr["module"].s


def custom_call(
    instruction: str, operands: Sequence[Tensor], results: Sequence[Result], in_place: bool = False
) -> list[Tensor]:
    """With `in_place`, each result has its operand's memory. XLA copies one that it still needs."""
    from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_call_module

    _register()
    fence, results = naming.token(*naming.FENCE), [Result(tf.bool, ()), *results]
    specs = [tf.TensorSpec(list(map(_if_known, shape)), dtype) for dtype, shape in results]
    # A module learns sizes only from the shapes of its arguments, so these carry the unknown ones.
    is_static = all(spec.shape.is_fully_defined() for spec in specs)
    templates = [] if is_static else [tf.zeros([0, *shape], tf.bool) for _, shape in results]
    token = tf.raw_ops.ReadVariableOp(resource=fence, dtype=tf.bool)
    token.set_shape([])
    operands = [token, *operands]
    token, *outputs = xla_call_module(
        [*operands, *templates],
        version=_MODULE_VERSION,
        module=_module(instruction, operands, templates, specs, in_place and is_static),
        Sout=[spec.shape for spec in specs],
        Tout=[spec.dtype for spec in specs],
        platforms=["CPU"],
    )
    tf.raw_ops.AssignVariableOp(resource=fence, value=token)
    return list(outputs)


def _if_known(size: Any) -> int | None:
    return None if tf.is_tensor(size) else size


def _module(
    instruction: str, operands: Sequence[Tensor], templates: Sequence[Tensor], results: list[Any],
    in_place: bool,
) -> str:  # fmt: skip
    arguments = [f"%a{number}" for number in range(len(operands) + len(templates))]
    values, types, lines = arguments[: len(operands)], list(map(_type, operands)), []
    for template, argument in zip(templates, arguments[len(operands) :]):
        lines += _read_shape(argument, template)
        values.append(f"{argument}_shape")
        types.append(f"tensor<{template.shape.rank - 1}xi32>")
    escaped = "".join(f"\\{byte:02x}" for byte in instruction.encode())
    ranks = [operand.shape.rank for operand in operands] + [1] * len(templates)
    attributes = [
        "api_version = 4 : i32",
        "has_side_effect = true",
        f'backend_config = {{instruction = "{escaped}"}}',
        f"operand_layouts = {_row_major(ranks)}",
        f"result_layouts = {_row_major([result.shape.rank for result in results])}",
    ]
    if in_place:
        attributes.append(f"output_operand_aliases = {_aliases(range(1, len(results)))}")
    if templates:
        indices = list(range(len(operands), len(values)))
        attributes.append(
            f"indices_of_shape_operands = dense<{indices}> : tensor<{len(indices)}xi64>"
        )
    parameters = map("{}: {}".format, arguments, map(_type, [*operands, *templates]))
    outputs = ", ".join(f"%r{number}" for number in range(len(results)))
    returned = ", ".join(map(_type, results))
    is_polymorphic = bool(templates) or not all(each.shape.is_fully_defined() for each in operands)
    return f"""module attributes {{jax.uses_shape_polymorphism = {str(is_polymorphic).lower()}}} {{
    func.func public @main({", ".join(parameters)}) -> ({returned}) {{
        {" ".join(lines)}
        {outputs} = stablehlo.custom_call @{ffi.TARGET}({", ".join(values)})
            {{{", ".join(attributes)}}} : ({", ".join(types)}) -> ({returned})
        return {outputs} : {returned}
    }} }}"""


def _read_shape(name: str, template: Tensor) -> list[str]:
    """Defines `name`_shape as the template's shape without its first dimension."""
    rank, lines = template.shape.rank - 1, []
    parts, types = [f"{name}_none"], ["tensor<0xi32>", *["tensor<1xi32>"] * rank]
    lines.append(f"{name}_none = stablehlo.constant dense<> : tensor<0xi32>")
    for axis in range(1, rank + 1):
        parts.append(part := f"{name}_{axis}")
        lines += [
            f"{part}_size = stablehlo.get_dimension_size {name}, dim = {axis}",
            f": ({_type(template)}) -> tensor<i32>",
            f"{part} = stablehlo.reshape {part}_size : (tensor<i32>) -> tensor<1xi32>",
        ]
    return [
        *lines,
        f"{name}_shape = stablehlo.concatenate {', '.join(parts)}, dim = 0",
        f": ({', '.join(types)}) -> tensor<{rank}xi32>",
    ]


def _type(tensor: Tensor) -> str:
    sizes = "".join("?x" if size is None else f"{size}x" for size in tensor.shape)
    return f"tensor<{sizes}{_ELEMENTS[tensor.dtype.name]}>"


def _aliases(indices: Sequence[int]) -> str:
    pairs = (f"output_tuple_indices = [{n}], operand_index = {n}" for n in indices)
    aliases = (
        f"#stablehlo.output_operand_alias<{pair}, operand_tuple_indices = []>" for pair in pairs
    )
    return f"[{', '.join(aliases)}]"


def _row_major(ranks: Sequence[int]) -> str:
    orders = (f"dense<{list(range(n))[::-1] or ''}> : tensor<{n}xindex>" for n in ranks)
    return f"[{', '.join(orders)}]"


if _IS_SUPPORTED:
    _register_on_loading()
