"""Makes CPU tensors behave as if they were on the card, and follows each op on them."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from harness.simulated_gpu import graphs, streams
from harness.simulated_gpu.memory import (
    HOST,
    PINNED,
    UNDECIDED,
    is_on_card,
    place_of,
    put_on_card,
    storage_of,
)
from harness.simulated_gpu.streams import DEVICE

ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "set_"}
SYNCING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "is_nonzero"}
GARBAGE = 0xA5

_real = torch._C.TensorBase


class Watch(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), op.overloadpacket.__name__
        inputs = _tensors((args, kwargs))
        if name == "copy_" and _crosses(*inputs):
            return _transfer(*args, **kwargs)
        from_python, pinned = "pin_memory" in kwargs, kwargs.pop("pin_memory", None)
        result = op(*args, **kwargs)
        if op.is_view:
            return result
        given = {id(storage_of(tensor)) for tensor in inputs}
        new = [tensor for tensor in _tensors(result) if id(storage_of(tensor)) not in given]
        graph = graphs.capture_of(streams.current())
        if kwargs.get("device") == DEVICE or any(map(is_on_card, inputs)):
            if graph:
                graph.kernels.append(partial(_replay, op, args, kwargs, result))
            elif new:
                graphs.unsafe("an allocation")
            _run_on_card(name, inputs, _written(op, args, kwargs), new, _kernels(name, args))
        elif pinned:
            graphs.unsafe("an allocation")
            storage_of(result).place = PINNED
        elif all(place_of(t) == UNDECIDED for t in inputs) and (inputs or not from_python):
            for tensor in new:
                storage_of(tensor).place = UNDECIDED
        return result


def _replay(op, args, kwargs, captured):
    for target, source in zip(_tensors(captured), _tensors(op(*args, **kwargs))):
        target.copy_(source)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _written(op, args, kwargs):
    schema = op._schema.arguments
    values = {**dict(zip((argument.name for argument in schema), args)), **kwargs}
    return _tensors([values.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])


def _kernels(name, args):
    """A foreach op is one kernel only if all its pairs are laid out alike."""
    if name != "_foreach_copy_":
        return int(name not in ALLOCATORS)
    alike = all(target.stride() == source.stride() for target, source in zip(*args[:2]))
    one_dtype = all(len({tensor.dtype for tensor in side}) == 1 for side in args[:2])
    return 1 if alike and one_dtype else len(args[0])


def _run_on_card(name, inputs, written, new, kernels):
    strays = [t for t in inputs if place_of(t) in (HOST, PINNED) and t.dim()]
    if strays and name not in ("_to_copy", "index", "index_put_"):
        raise RuntimeError(f"Expected all tensors of {name} to be on the same device.")
    for tensor in [*new, *(t for t in inputs if place_of(t) == UNDECIDED)]:
        put_on_card(tensor)
    if kernels:
        launch(name, inputs, [*written, *new], kernels)
        read = {"copy_": inputs[1:], "_foreach_copy_": inputs[len(written) :]}.get(name, inputs)
        touched = [*written, *new] + read * (not name.startswith("new_"))
        streams.counts["bytes"] += sum(t.nbytes for t in touched if not t.is_sparse)
    if name in SYNCING:
        streams.current().synchronize()


def launch(name, read, written, kernels=1):
    with streams.lock:
        streams.current().launch(kernels)
        for tensors, writes in [(read, False), (written, True)]:
            for tensor in filter(is_on_card, tensors):
                place_of(tensor).access(tensor, writes, name)


def _crosses(target, source):
    on_host = [place_of(tensor) in (HOST, PINNED) for tensor in (target, source)]
    return any(on_host) and (is_on_card(target) or is_on_card(source))


def _transfer(target, source, non_blocking=False):
    """It lets the host go on only if the host's side is pinned."""
    is_async = non_blocking and PINNED in (place_of(target), place_of(source))
    with streams.lock:
        launch("copy_", [source], [target])
        if is_async and is_on_card(source):
            streams.current().on_arrival(partial(_copy_unseen, target, source.clone()))
            storage_of(target).fill_(GARBAGE)
        else:
            target.copy_(source)
    if not is_async:
        streams.current().synchronize()
    return target


def _copy_unseen(target, source):
    with torch._C._DisableTorchDispatch(), torch.inference_mode(target.is_inference()):
        target.copy_(source)


def _to(tensor, *args, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(
        *args, **{key: value for key, value in kwargs.items() if key != "copy"}
    )
    device, dtype = device or tensor.device, dtype or tensor.dtype
    if device == tensor.device:
        options = {key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
        return _real.to(tensor, dtype, **options)
    return _Move.apply(tensor, device, dtype, non_blocking)


class _Move(torch.autograd.Function):
    """Autograd sees one device, and would not bring the gradient back by itself."""

    @staticmethod
    def forward(ctx, tensor, device, dtype, non_blocking):
        ctx.origin = tensor.device, tensor.dtype
        moved = torch.empty(tensor.shape, dtype=dtype, device=device)
        return moved.copy_(tensor, non_blocking=non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return _to(grad, *ctx.origin), None, None, None


def _numpy(tensor, **options):
    if is_on_card(tensor):
        raise TypeError("A tensor on the card cannot be converted to NumPy.")
    return _real.numpy(tensor, **options)


def watched():
    """The mode is per thread. The engine's own thread gets it as it enters a stream."""
    return nullcontext() if _get_current_dispatch_mode() else Watch()


def _empty(*args, **kwargs):
    """The engine's thread asks for pinned memory outside any stream."""
    with watched() if kwargs.get("pin_memory") else nullcontext():
        return torch._C._VariableFunctions.empty(*args, **kwargs)


def install():
    torch.empty = _empty
    Tensor.is_cuda = property(is_on_card)
    Tensor.is_cpu = property(lambda tensor: not is_on_card(tensor))
    Tensor.device = property(lambda t: DEVICE if is_on_card(t) else _real.device.__get__(t))
    Tensor.to, Tensor.numpy = _to, _numpy
    Tensor.cpu = lambda tensor: _to(tensor, "cpu")
    Tensor.tolist = lambda tensor: _real.tolist(tensor.cpu())
    Tensor.record_stream = lambda tensor, stream: place_of(tensor).recorded.add(stream)
    Watch().__enter__()
