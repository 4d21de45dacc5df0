"""One rank of a benchmark of collectives: collectives.py SUITE PEER..."""

from __future__ import annotations

import sys
from functools import partial
from math import prod

import torch
from peers import Peer, start_peers
from timing import MIB, Figures, Work, median_seconds, report
from torch import Tensor

SIZES = {"4 B": (4, 250), "64 KiB": (64 << 10, 100), "1 MiB": (MIB, 50), "64 MiB": (64 * MIB, 4)}
# A call of about a microsecond is timed in batches, or reading the clock would be a part of it.
BATCHES = dict.fromkeys(["hvdbind", "MPI", "MPICH", "Open MPI"], 20)

Peers = dict[str, Peer]


def pattern(length: int, rank: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return ((torch.arange(length, dtype=torch.int32) % 13 + 1) * (rank + 1)).to(dtype)


def checked_sum(
    peer: Peer, lengths: list[int], dtype: torch.dtype = torch.float32, blocking: bool = True
) -> Work:
    tensors = [pattern(length, peer.rank, dtype) for length in lengths]
    alone = peer.allreduce if blocking else peer.allreduce_async
    work = alone(*tensors) if len(tensors) == 1 else peer.allreduce_all(tensors)
    work()
    for tensor in tensors:
        expected = pattern(len(tensor), 0, dtype) * sum(range(peer.size + 1))
        assert torch.equal(tensor, expected), f"{peer} is wrong"
        tensor.zero_()  # so that repeated sums do not overflow
    return work


def time_sums(peers: Peers, lengths: list[int], repeats: int) -> dict[str, float]:
    return median_seconds({name: checked_sum(p, lengths) for name, p in peers.items()}, repeats)


def allreduce(peers: Peers, fewer: int = 1) -> Figures:
    figures, sizes = {}, dict(SIZES)
    _, repeats = sizes.pop("4 B")
    for case, blocking in {"4 B": True, "4 B, async": False}.items():
        work = {name: checked_sum(peer, [1], blocking=blocking) for name, peer in peers.items()}
        figures[f"allreduce, {case}"] = median_seconds(work, repeats // fewer, BATCHES)
    for case, (nbytes, repeats) in sizes.items():
        figures[f"allreduce, {case}"] = time_sums(peers, [nbytes // 4], max(repeats // fewer, 2))
    return figures


def resnet50_shapes() -> list[tuple[int, ...]]:
    """Each convolution is followed by a batch norm's two vectors."""
    convolutions, inputs = [(64, 3, 7, 7)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        convolutions.append((4 * width, inputs))
        for _ in range(blocks):
            convolutions += [(width, inputs), (width, width, 3, 3), (4 * width, width)]
            inputs = 4 * width
    shapes = [shape for each in convolutions for shape in (each, each[:1], each[:1])]
    return [*shapes, (1000, inputs), (1000,)]


def movement(peers: Peers, length: int = 16 * MIB // 4) -> Figures:
    some = next(iter(peers.values()))
    inputs = [pattern(length, rank) for rank in range(some.size)]
    shares = [tensor.chunk(some.size)[some.rank] for tensor in inputs]
    results = {
        "allgather": torch.cat(inputs),
        "broadcast": inputs[0],
        "reducescatter": sum(shares),
        "alltoall": torch.cat(shares),
    }
    figures = {}
    for kind, expected in results.items():
        work = {name: getattr(p, kind)(inputs[p.rank].clone()) for name, p in peers.items()}
        for name, call in work.items():
            assert torch.equal(call(), expected), f"{name} is wrong"
        figures[f"{kind}, 16 MiB"] = median_seconds(work, 8)
    return figures


def everything(peers: Peers) -> Figures:
    lengths = list(map(prod, resnet50_shapes()))
    resnet = {f"ResNet-50's {len(lengths)} gradients": time_sums(peers, lengths, 3)}
    return allreduce(peers) | resnet | movement(peers)


def dtypes(peers: Peers) -> Figures:
    """Equal bytes of each, and beside them an addition that involves no other rank."""
    (peer,), figures = peers.values(), {}
    for case in ("1 MiB", "64 MiB"):
        nbytes, repeats = SIZES[case]
        kinds = {name: getattr(torch, name) for name in ("float32", "float16", "bfloat16")}
        work = {name: checked_sum(peer, [nbytes // d.itemsize], d) for name, d in kinds.items()}
        work["local a += b"] = partial(Tensor.add_, *torch.zeros(2, nbytes // 4))
        figures[case] = median_seconds(work, repeats)
    return figures


def hosts(peers: Peers) -> Figures:
    sizes = {**SIZES, "16 MiB": (16 * MIB, 6)}
    del sizes["64 MiB"]
    fewer = next(iter(peers.values())).size
    return {
        case: time_sums(peers, [nbytes // 4], max(repeats // fewer, 2))
        for case, (nbytes, repeats) in sizes.items()
    }


def ping_pong(peers: Peers) -> Figures:
    def there_and_back(peer: Peer, length: int) -> Work:
        send, recv = peer.messages(pattern(length, peer.rank), 1 - peer.rank)
        work = (lambda: (recv(), send())[0]) if peer.rank else (lambda: (send(), recv())[1])
        assert torch.equal(work(), pattern(length, 1 - peer.rank)), f"{peer} is wrong"
        return work

    def trips(nbytes: int) -> dict[str, Work]:
        return {name: there_and_back(peer, nbytes // 4) for name, peer in peers.items()}

    return {
        "4 B": median_seconds(trips(4), SIZES["4 B"][1], BATCHES),
        "16 MiB": median_seconds(trips(16 * MIB), 10),
    }


def with_messages(peers: Peers) -> Figures:
    messages = {f"there and back, {case}": cells for case, cells in ping_pong(peers).items()}
    return everything(peers) | messages


def large(peers: Peers) -> Figures:
    return {"64 MiB": time_sums(peers, [64 * MIB // 4], 4)}


SUITES = {
    "everything": everything,
    "with-messages": with_messages,
    "crowded": partial(allreduce, fewer=10),
    "dtypes": dtypes,
    "hosts": hosts,
    "large": large,
    "ping-pong": ping_pong,
}

if __name__ == "__main__":
    started = start_peers(sys.argv[2:])
    report(started[sys.argv[2]].rank, SUITES[sys.argv[1]](started))
