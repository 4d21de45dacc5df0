"""The pictures of docs/performance.md."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from layouts import curves
from timing import OURS, Figures

MARKERS = "osD^v"


@contextmanager
def drawing(path: Path) -> Iterator[Any]:
    from matplotlib.figure import Figure  # `make gpu` runs without it

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    yield axes
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def plot_ratios(figures: Figures, path: Path) -> None:
    peers = [peer for peer in next(iter(figures.values())) if peer != OURS]
    with drawing(path) as axes:
        for peer, marker in zip(peers, MARKERS):
            ratios = [cells[peer] / cells[OURS] for cells in figures.values()]
            axes.scatter(ratios, list(figures), marker=marker, label=peer, zorder=2)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xscale="log", xlabel="time over hvdbind's: right of the line, hvdbind is faster")
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.invert_yaxis()


def plot_curves(figures: Figures, path: Path) -> None:
    with drawing(path) as axes:
        for (method, points), marker in zip(curves(figures).items(), MARKERS):
            _, seconds, losses = zip(*points)
            axes.plot(seconds, losses, marker=marker, markersize=4, label=method)
        axes.set(xlabel="seconds of training", ylabel="held-out loss, nats per character")
        axes.set_xlim(left=0)
