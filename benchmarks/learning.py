"""One rank that trains a small language model for a fixed time: learning.py METHOD

The text is the part of Python's documentation that `help()` shows, which comes with Python. Its
copyright is the Python Software Foundation's, under the PSF License.
"""

from __future__ import annotations

import sys
import time
from pydoc_data.topics import topics

import torch
from methods import distribute, ranks_agree
from peers import start_torch_distributed
from timing import DILOCO, LOCAL_SGD, PERIOD, Figures, report
from torch import Tensor, nn

import hvdbind.torch as hvd

SECONDS, SECONDS_BETWEEN_POINTS = 50, 5
CHARACTERS, WIDTH, LAYERS = 128, 128, 4
SEQUENCES, CONTEXT = 8, 32  # in a rank's batch
RATE, WARM_UP_STEPS = 2e-3, 16


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTERS))
        self.mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each character of the windows from those before it."""
        hidden = self.characters(windows[:, :-1]) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return nn.functional.cross_entropy(
            self.head(hidden).flatten(0, 1), windows[:, 1:].flatten()
        )


def read_windows() -> tuple[Tensor, Tensor]:
    """Pieces of text to train on, and those of every 20th paragraph, which are held out."""
    found = (each for _, topic in sorted(topics.items()) for each in topic.split("\n\n"))
    # Topics repeat each other, and no held-out paragraph may be trained on.
    paragraphs = list(dict.fromkeys(" ".join(each.split()) for each in found))
    held_out = paragraphs[::20]
    del paragraphs[::20]
    return cut(paragraphs, stride=1), cut(held_out, stride=CONTEXT)


def cut(paragraphs: list[str], stride: int) -> Tensor:
    text = "\n".join(paragraphs).encode("ascii", "replace")
    return torch.tensor(list(text)).unfold(0, CONTEXT + 1, stride)


def evaluate(model: nn.Module, windows: Tensor) -> float:
    share = windows.tensor_split(hvd.size())[hvd.rank()]
    with torch.no_grad():
        total = sum(model(part) * len(part) for part in share.split(32))
    return hvd.allreduce(total, op=hvd.Sum).item() / len(windows)


def train(method: str) -> Figures:
    windows, held_out = read_windows()
    torch.manual_seed(0)
    model = LanguageModel()
    distributed, optimizer = distribute(method, hvd, model, torch.optim.AdamW, RATE)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=WARM_UP_STEPS)
    draws = torch.Generator().manual_seed(hvd.rank() + 1)
    # The clock is read where all hosts have the same weights, so no exchange has to be forced.
    stretch = PERIOD if method in (LOCAL_SGD, DILOCO) else 4

    def timed_stretch() -> float:
        start = time.perf_counter()
        for _ in range(stretch):
            optimizer.zero_grad()
            distributed(
                windows[torch.randint(len(windows), [SEQUENCES], generator=draws)]
            ).backward()
            optimizer.step()
            warm_up.step()
        return hvd.allreduce(torch.tensor(time.perf_counter() - start), op=hvd.Max).item()

    points, steps, seconds = {}, 0, 0.0
    hvd.barrier()
    for due in range(SECONDS_BETWEEN_POINTS, SECONDS + 1, SECONDS_BETWEEN_POINTS):
        while seconds < due:
            seconds += timed_stretch()
            steps += stretch
        assert ranks_agree(hvd, model), f"the ranks differ under {method}"
        points[str(steps)] = {"seconds": seconds, "loss": evaluate(model, held_out)}
    return points


if __name__ == "__main__":
    hvd.init()
    start_torch_distributed("gloo")
    report(hvd.rank(), train(sys.argv[1]))
