"""Lightning on 2 ranks with batches of 4, against Lightning alone with batches of 8."""

import horovod.torch as hvd
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from harness.examples import run_example
from harness.torch_training import assert_same_weights, make_model

ROWS = torch.randn(32, 6, generator=torch.Generator().manual_seed(0)).double()
DATA = TensorDataset(ROWS[:, :4], ROWS[:, 4:])


class Module(pl.LightningModule):
    def __init__(self, seed, rate, optimizers):
        super().__init__()
        self.layers, self.rate, self.count = make_model(seed), rate, optimizers

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    def training_step(self, batch, index, optimizer_idx=0):
        return self.loss(batch)

    def validation_step(self, batch, index):
        # Not `sync_dist=True`, which this Lightning honours only under torch.distributed.
        self.log("loss", self.trainer.strategy.reduce(self.loss(batch)))

    test_step = validation_step

    def predict_step(self, batch, index):
        return self.layers(batch[0])

    def configure_optimizers(self):
        parts = [self.layers] if self.count == 1 else [self.layers[0], self.layers[2]]
        optimizers = [torch.optim.SGD(part.parameters(), self.rate, 0.9) for part in parts]
        return optimizers, [torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in optimizers]


def loader(distributed):
    if distributed:
        return DataLoader(DATA, 4, sampler=DistributedSampler(DATA, 2, hvd.rank(), shuffle=False))
    return DataLoader(DATA, 8)


def fit(distributed, epochs, optimizers, checkpoint=None):
    # Lightning multiplies the rate by the number of ranks.
    model = Module(hvd.rank() if distributed else 0, 0.05 if distributed else 0.1, optimizers)
    trainer = pl.Trainer(
        strategy="horovod" if distributed else pl.strategies.SingleDeviceStrategy(),
        max_epochs=epochs,
        gradient_clip_val=0.3,
        precision=64,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader(distributed), loader(distributed), ckpt_path=checkpoint)
    return model, trainer


hvd.init()
for optimizers in [1, 2]:
    reference, _ = fit(False, 3, optimizers)
    model, trainer = fit(True, 3, optimizers)
    assert trainer.world_size == 2
    assert_same_weights([model], [reference])

    fit(True, 1, optimizers)[1].save_checkpoint("first.ckpt")
    assert_same_weights(fit(True, 3, optimizers, "first.ckpt"), [reference])

expected = reference.loss(DATA.tensors).item()
for stage in [trainer.validate, trainer.test]:
    (metrics,) = stage(model, loader(True), verbose=False)
    assert metrics == {"loss": pytest.approx(expected)}, (metrics, expected)
predicted = torch.cat(trainer.predict(model, loader(True)))
torch.testing.assert_close(predicted, reference.layers(DATA.tensors[0])[hvd.rank() :: 2])
run_example(hvd, "lightning_digits.py")
print("all checks passed")
