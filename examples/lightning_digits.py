"""PyTorch Lightning 1.9.5, which imports Horovod by itself.

hvdrun -np 2 --as-horovod python examples/lightning_digits.py
"""

import digits
import horovod.torch as hvd
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.005)  # Lightning scales it by the ranks


pl.seed_everything(0)
train_x, train_y, test_x, test_y = map(torch.tensor, digits.load(rank=0, size=1))
model = Classifier()
trainer = pl.Trainer(strategy="horovod", max_epochs=20, logger=False, enable_checkpointing=False)
trainer.fit(model, DataLoader(TensorDataset(train_x, train_y), batch_size=32, shuffle=True))
accuracy = (model.layers(test_x).argmax(1) == test_y).float().mean().item()
digits.report(hvd, accuracy, [tensor.numpy() for tensor in model.state_dict().values()])
