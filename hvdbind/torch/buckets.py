"""Packs a bucket of gradients for its op, and unpacks the result.

Gradients are packed into flat tensors, so that the engine's work does not grow with their number,
and so that the program can read its own while the op is under way. In shared memory a large one
travels by itself, since an op that the program waits for can then do without its copy.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import compress
from operator import attrgetter
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hvdbind import _native
from hvdbind.common import job
from hvdbind.contract.ops import ALLREDUCE
from hvdbind.torch import gradients
from hvdbind.torch.adapter import TORCH, note_writes
from hvdbind.torch.compression import BF16Compressor, FP16Compressor, NoneCompressor
from hvdbind.training.buckets import partition
from hvdbind.training.replicas import AddUp
from hvdbind.training.rules import GradientRule

LARGE_BYTES = 64 << 10  # above which, in shared memory, two copies cost more than another tensor

_SENT_AS = {NoneCompressor: None, FP16Compressor: torch.float16, BF16Compressor: torch.bfloat16}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the dimensions
_FULL_FLOATS = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def plan_buckets(parameters: Sequence[Tensor], groups: Any = None) -> list[Sequence[Tensor]]:
    """Frozen parameters go apart, where they do not hold up a bucket that could start."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    split = partial(partition, nbytes=_nbytes, is_on_gpu=attrgetter("is_cuda"))
    return [*split(trainable, groups), *split(frozen, None)]


def _nbytes(parameter: Tensor) -> int:
    return 0 if is_lazy(parameter) else parameter.numel() * parameter.element_size()


class Packed(NamedTuple):
    """A bucket that is ready for its op."""

    rule: GradientRule
    tensors: list[Tensor]
    store: Callable[[list[Tensor]], Any]  # takes the op's results, as a rule into the gradients
    in_place: bool = True
    inspection: _native.Inspection | None = None  # if the core has packed it
    structure: str = ""  # which gradients are not in their logical order
    kind: str = ALLREDUCE


def is_cast(compression: Any) -> bool:
    """Whether it changes at most the dtype, and so can take many gradients as one tensor."""
    return any(compression is known for known in _SENT_AS)


class Packer:
    """Packs one bucket in each round. It keeps its memory from one to the next."""

    def __init__(self, rule: GradientRule) -> None:
        self._rule = rule
        self._copies: _Copies | None = None
        self._channels_last: set[Tensor] = set()  # the parameters that every rank has so
        self._agreed_in: object = None

    @property
    def lacks_layouts(self) -> bool:
        return self._agreed_in != _era()

    def take_layouts(self, channels_last: set[Tensor]) -> None:
        self._channels_last, self._agreed_in = channels_last, _era()

    def let_go(self) -> None:
        """For when an op may yet write to that memory."""
        self._copies = None

    def pack(self, parameters: Sequence[Tensor], lent: set[int] | None = None) -> Packed:
        """The gradients stay as they are, unless the caller keeps a set of the storages `lent`.

        It must then wait for this op before the program goes on, and pack all before it starts any.
        """
        compression = self._rule.compression
        if not is_cast(compression):
            return _compress(self._rule, parameters)
        complete = gradients.dense_gradient if lent is None else gradients.own_dense_gradient
        grads = _read(parameters, complete)
        permuted = self._permuted(parameters)
        if not (self._copies and self._copies.fit(grads) and self._copies.permuted == permuted):
            self._copies = _Copies(grads, _SENT_AS[compression], permuted)
        copies = self._copies
        are_lent = lent is not None and copies.lend(grads, lent)
        factor, rule = self._rule.scaled_early() if copies.can_scale else (1.0, self._rule)

        def store(_: object) -> None:
            copies.unpack(_read(parameters, gradients.own_dense_gradient), are_lent)

        inspection = copies.pack(grads, are_lent, factor)
        structure = f"channels_last at {permuted}" if permuted else ""
        return Packed(rule, copies.tensors(grads, are_lent), store, True, inspection, structure)

    def flatten(self, parameters: Sequence[Tensor]) -> Packed:
        """One tensor for each dtype and device, in the logical order. The caller stores them."""
        grads = _read(parameters, gradients.dense_gradient)
        if not (self._copies and self._copies.fit(grads)):
            self._copies = _Copies(grads, _SENT_AS[self._rule.compression], [], all_flat=True)
        inspection = self._copies.pack(grads, False, 1.0)
        return Packed(self._rule, self._copies.tensors(grads, False), list, False, inspection)

    def _permuted(self, parameters: Sequence[Tensor]) -> list[int]:
        if not self._channels_last or self.lacks_layouts:
            return []
        return [position for position, p in enumerate(parameters) if p in self._channels_last]


def _era() -> object:
    """An agreement lasts until a reset or a `join()`, which brings in ranks that had no part."""
    current = job.current()
    return weakref.ref(current), current.epoch


def agree_on_layouts(buckets: Mapping[Packer, Sequence[Tensor]], add_up: AddUp) -> None:
    """Collective. What every rank has as `channels_last` travels in that order from then on.

    A card copies a list of tensors with one kernel only if each is laid out like its copy.
    """
    parameters = [parameter for bucket in buckets.values() for parameter in bucket]
    present, *counts = add_up([1, *map(_is_channels_last, parameters)])
    agreed = {parameter for parameter, count in zip(parameters, counts) if count == present}
    for packer, bucket in buckets.items():
        packer.take_layouts(agreed.intersection(bucket))


def _is_channels_last(parameter: Tensor) -> bool:
    if is_lazy(parameter) or parameter.is_sparse or parameter.is_contiguous():
        return False
    layout = _CHANNELS_LAST.get(parameter.dim())
    return layout is not None and parameter.is_contiguous(memory_format=layout)


def _compress(rule: GradientRule, parameters: Sequence[Tensor]) -> Packed:
    """For a compressor of the program's own, which takes one gradient at a time."""
    pairs = [rule.compression.compress(gradients.dense_gradient(p)) for p in parameters]

    def store(results: list[Tensor]) -> None:
        for parameter, result, (_, context) in zip(parameters, results, pairs):
            gradients.store(parameter, rule.compression.decompress(result, context))

    return Packed(rule, [tensor for tensor, _ in pairs], store, in_place=False)


class _Gradients(NamedTuple):
    tensors: list[Tensor]
    in_core: _native.Bucket | None  # unless they are on a GPU, or in an odd layout

    def form(self) -> object:
        """All that the layout of their copies depends on."""
        forms = (
            self.in_core.form()
            if self.in_core
            else [(grad.shape, grad.dtype, grad.device) for grad in self.tensors]
        )
        return forms, job.current().engine.in_shared_memory  # which a reset can change


def _read(parameters: Sequence[Tensor], complete: Callable[[Tensor], Tensor]) -> _Gradients:
    """`complete` is needed only if the core cannot take the gradients as they are."""
    grads: list[Any] = [parameter.grad for parameter in parameters]
    if not (in_core := TORCH.bucket(grads)):
        grads = list(map(complete, parameters))
        in_core = TORCH.bucket(grads)
    return _Gradients(grads, in_core)


class _Flat(NamedTuple):
    """The copies of some gradients, one after another."""

    tensor: Tensor
    views: dict[int, Tensor]  # by the position of each gradient in its bucket


class _Copies:
    """A flat tensor for each dtype and device, and when it is needed one for each large gradient.

    None is large on a GPU, since NCCL needs one tensor for one call.
    """

    def __init__(
        self,
        grads: _Gradients,
        sent_as: torch.dtype | None,
        permuted: list[int],
        all_flat: bool = False,
    ) -> None:
        """`permuted` has the positions of those whose copies are `channels_last`."""
        self._form, self.permuted = grads.form(), permuted
        self._are_plain = not (sent_as or permuted)  # so that the core can make them
        in_shared_memory = job.current().engine.in_shared_memory
        alike: dict[object, dict[int, Tensor]] = {}
        self._large: dict[int, tuple[torch.Size, torch.dtype]] = {}
        for position, grad in enumerate(grads.tensors):
            is_large = in_shared_memory and grad.is_cpu and grad.nbytes > LARGE_BYTES
            if is_large and not (sent_as or all_flat):
                self._large[position] = grad.shape, grad.dtype
            else:
                alike.setdefault((grad.dtype, grad.device), {})[position] = grad
        self._flats = [_allocate(members, sent_as, permuted) for members in alike.values()]
        self._addresses = _addresses(self._flats, len(grads.tensors))
        # In shared memory an op scales in its only pass. A network's library needs another one.
        self.can_scale = not in_shared_memory and all(
            flat.tensor.is_cpu and flat.tensor.dtype in _FULL_FLOATS for flat in self._flats
        )

    def fit(self, grads: _Gradients) -> bool:
        return self._form == grads.form()

    def lend(self, grads: _Gradients, lent: set[int]) -> bool:
        """Whether the op may work on the large gradients, as it may only once on any memory."""
        storages = {grads.tensors[index].untyped_storage().data_ptr() for index in self._large}
        if are_apart := len(storages) == len(self._large) and lent.isdisjoint(storages):
            lent.update(storages)
        return are_apart

    @cached_property
    def _all_flats(self) -> list[_Flat]:
        with torch.inference_mode(False):
            return self._flats + [
                _Flat(copy := torch.empty(shape, dtype=dtype, device="cpu"), {position: copy})
                for position, (shape, dtype) in self._large.items()
            ]

    @cached_property
    def _all_addresses(self) -> list[int]:
        return _addresses(self._all_flats, len(self._addresses))

    def tensors(self, grads: _Gradients, are_lent: bool) -> list[Tensor]:
        """Those of the op. They have the same shapes either way, so the ranks need not agree."""
        if not are_lent:
            return [flat.tensor for flat in self._all_flats]
        return [flat.tensor for flat in self._flats] + [grads.tensors[p] for p in self._large]

    def pack(self, grads: _Gradients, are_lent: bool, factor: float) -> _native.Inspection | None:
        if grads.in_core and self._are_plain:
            return grads.in_core.pack(self._addresses if are_lent else self._all_addresses, factor)
        with torch.no_grad():
            for views, sources in self._batches(grads, are_lent):
                torch._foreach_copy_(views, sources)
            for flat in self._flats if factor != 1 else ():
                flat.tensor.mul_(factor)
        return None

    def unpack(self, grads: _Gradients, are_lent: bool) -> None:
        gradients.unmark(*grads.tensors)
        if grads.in_core and self._are_plain and self.fit(grads):
            grads.in_core.unpack(self._addresses if are_lent else self._all_addresses)
            note_writes(grads.tensors)
        else:
            for views, targets in self._batches(grads, are_lent):
                torch._foreach_copy_(targets, views)

    def _batches(
        self, grads: _Gradients, are_lent: bool
    ) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Views and their gradients. One odd layout would cost a GPU a kernel for each of them."""
        for _, views in self._flats if are_lent else self._all_flats:
            own = [grads.tensors[position] for position in views]
            alike = [view.stride() == grad.stride() for view, grad in zip(views.values(), own)]
            for chosen in filter(any, [alike, [not each for each in alike]]):
                yield list(compress(views.values(), chosen)), list(compress(own, chosen))


def _allocate(grads: dict[int, Tensor], sent_as: torch.dtype | None, permuted: list[int]) -> _Flat:
    first, lengths = next(iter(grads.values())), [grad.numel() for grad in grads.values()]
    dtype = sent_as if sent_as and first.is_floating_point() else first.dtype
    with torch.inference_mode(False), torch.no_grad():
        tensor = torch.empty(sum(lengths), dtype=dtype, device=first.device)
        views = {
            position: part.as_strided(grad.shape, _strides(grad, position in permuted))
            for (position, grad), part in zip(grads.items(), tensor.split(lengths))
        }
        return _Flat(tensor, views)


def _strides(grad: Tensor, is_permuted: bool) -> tuple[int, ...]:
    """The gradient's own if they will do, since a dimension of length 1 may have any."""
    layout = _CHANNELS_LAST[grad.dim()] if is_permuted else torch.contiguous_format
    if grad.is_contiguous(memory_format=layout):
        return grad.stride()
    return torch.empty(grad.shape, device="meta", memory_format=layout).stride()


def _addresses(flats: list[_Flat], count: int) -> list[int]:
    known = {position: view.data_ptr() for flat in flats for position, view in flat.views.items()}
    return [known.get(position, 0) for position in range(count)]
