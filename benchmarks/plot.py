"""The table of collectives as a picture."""

from __future__ import annotations

from matplotlib.figure import Figure
from tables import OURS
from timing import Figures


def plot(figures: Figures, path: str) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    peers = [peer for peer in next(iter(figures.values())) if peer != OURS]
    for peer, marker in zip(peers, "osD^"):
        ratios = [cells[peer] / cells[OURS] for cells in figures.values()]
        axes.scatter(ratios, list(figures), marker=marker, label=peer, zorder=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="time over hvdbind's: right of the line, hvdbind is faster")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
