"""Lightning 2's DDP strategy on our backend, against one process."""

import os

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

import hvdbind.torch as hvd
import hvdbind.torch.distributed  # noqa: F401
from harness.torch_training import loss_on, make_model, momentum_sgd, train


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make_model(seed=int(os.environ["RANK"]))

    def training_step(self, step):
        self.log("rank", float(self.global_rank), sync_dist=True, batch_size=1)
        return loss_on(self.model, [self.global_rank], step)

    def configure_optimizers(self):
        return momentum_sgd(self.parameters())


module, reference = Module(), make_model()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy=DDPStrategy(process_group_backend="hvdbind"),
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(module, range(3))
train(reference, momentum_sgd(reference.parameters()), range(2))
torch.testing.assert_close(module.model.state_dict(), reference.state_dict())
assert trainer.callback_metrics["rank"] == 0.5
assert hvd.allgather_object(trainer.global_rank) == [0, 1]
print("all checks passed")
