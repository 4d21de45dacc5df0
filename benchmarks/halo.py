"""One rank of a jitted halo exchange in a ring, and of its gradient, beside mpi4jax's."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import mpi4jax
import numpy as np
from timing import MIB, OURS, Figures, Work, median_seconds, report

import hvdbind.jax as hvd

# The bytes of one halo, the steps in one jitted call, and repeats.
CASES = {
    "64 B": (64, 1, 200),
    "64 B, in a loop of 100": (64, 100, 20),
    "16 KiB, in a loop of 100": (16 << 10, 100, 5),
    "1 MiB": (MIB, 1, 20),
    "16 MiB": (16 * MIB, 1, 2),
}


def their_sendrecv(halo: jax.Array, dest: int, source: int) -> jax.Array:
    return mpi4jax.sendrecv(halo, halo, source=source, dest=dest)


def relax(sendrecv: Work, steps: int, edges: jax.Array) -> jax.Array:
    """A rank has nothing but its two edges, so that the time is that of the exchange."""
    after, before = (hvd.rank() + 1) % hvd.size(), (hvd.rank() - 1) % hvd.size()

    def step(_: int, edges: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        top, bottom = edges
        above, below = sendrecv(bottom, after, before), sendrecv(top, before, after)
        return 0.99 * top + 0.01 * above, 0.99 * bottom + 0.01 * below

    return step(0, edges) if steps == 1 else jax.lax.fori_loop(0, steps, step, edges)


def energy(sendrecv: Work, steps: int, edges: jax.Array) -> jax.Array:
    return sum(jnp.vdot(edge, edge) for edge in relax(sendrecv, steps, edges)) / 2


def expected(steps: int, passes: int) -> np.ndarray:
    """Each edge's value. A step is a symmetric matrix, so a gradient takes each step twice."""
    top = np.arange(hvd.size()) + 1.0
    bottom = -2 * top
    for _ in range(steps * passes):
        top, bottom = (
            0.99 * top + 0.01 * np.roll(bottom, 1),
            0.99 * bottom + 0.01 * np.roll(top, -1),
        )
    return np.array([[top[hvd.rank()]], [bottom[hvd.rank()]]])


def measure(case: str, nbytes: int, steps: int, repeats: int) -> Figures:
    top = jnp.full(nbytes // 4, hvd.rank() + 1.0)
    edges, figures = (top, -2 * top), {}
    for row, function, passes in [(case, relax, 1), (f"{case}, with grad", jax.grad(energy, 2), 2)]:
        work = {}
        for peer, sendrecv in [(OURS, hvd.sendrecv), ("mpi4jax", their_sendrecv)]:
            jitted = jax.jit(partial(function, sendrecv, steps))
            work[peer] = call = lambda jitted=jitted: jax.block_until_ready(jitted(edges))
            assert np.allclose(call(), expected(steps, passes), atol=1e-3), f"{peer} is wrong"
        figures[row] = {peer: s / steps for peer, s in median_seconds(work, repeats).items()}
    return figures


if __name__ == "__main__":
    hvd.init()
    rows = (measure(case, *sizes) for case, sizes in CASES.items())
    report(hvd.rank(), {row: seconds for figures in rows for row, seconds in figures.items()})
