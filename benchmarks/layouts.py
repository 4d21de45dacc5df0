"""Figures as Markdown tables."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from timing import MIB, Figures

Texts = dict[str, dict[str, str]]  # by row and column


class Point(NamedTuple):
    steps: int
    seconds: float
    loss: float


def peers_in_columns(figures: Figures) -> str:
    return markdown(with_ratios(figures))


def peers_in_rows(figures: Figures) -> str:
    turned: Texts = defaultdict(dict)
    for row, cells in with_ratios(figures).items():
        for peer, text in cells.items():
            turned[peer][row] = text
    return markdown(turned)


def ends_of_curves(figures: Figures) -> str:
    texts = {}
    for method, (*_, end) in curves(figures).items():
        texts[method] = {
            "training time": duration(end.seconds),
            "steps": f"{end.steps:,}",
            "held-out loss": f"{end.loss:.3f}",
        }
    return markdown(texts)


def curves(figures: Figures) -> dict[str, list[Point]]:
    """Each row is one point, and is named by its method and its number of steps."""
    points = defaultdict(list)
    for row, cells in figures.items():
        method, _, steps = row.rpartition(", ")
        points[method].append(Point(int(steps), **cells))
    return points


def with_ratios(figures: Figures) -> Texts:
    """Each figure but the first of its row is followed by its ratio to the first."""
    texts = {}
    for row, cells in figures.items():
        amount = size if row.endswith("bytes") else duration
        (ours, first), *others = cells.items()
        texts[row] = {ours: amount(first)}
        texts[row] |= {peer: f"{amount(value)} ({ratio(value / first)})" for peer, value in others}
    return texts


def markdown(texts: Texts) -> str:
    columns = list(dict.fromkeys(column for cells in texts.values() for column in cells))
    lines = [f"| | {' | '.join(columns)} |", "|---" * (1 + len(columns)) + "|"]
    for row, cells in texts.items():
        lines.append(f"| {row} | {' | '.join(cells.get(name, '') for name in columns)} |")
    return "\n".join(lines)


def ratio(value: float) -> str:
    return f"{value:.3f}x" if value < 0.1 else f"{value:.2f}x"


def duration(seconds: float) -> str:
    if seconds < 1e-5:
        return f"{seconds * 1e6:.2f} µs"
    if seconds >= 10:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def size(nbytes: float) -> str:
    if nbytes < 1024:
        return f"{nbytes:.0f} B"
    return f"{nbytes / 1024:.1f} KiB" if nbytes < MIB else f"{nbytes / MIB:.1f} MiB"
