"""Lightning 2 on two processes, with the backend that the argument names, if there is one."""

import sys

import lightning
from lightning.pytorch.strategies import DDPStrategy
from outcome import save

from harness.torch_training import loss_on, make_model, momentum_sgd


class Module(lightning.LightningModule):
    def setup(self, stage):
        self.model = make_model(seed=self.global_rank)

    def training_step(self, step):
        self.log("rank", float(self.global_rank), sync_dist=True, batch_size=1)
        return loss_on(self.model, [self.global_rank], step)

    def configure_optimizers(self):
        return momentum_sgd(self.parameters())


strategy = DDPStrategy(process_group_backend=sys.argv[1]) if sys.argv[1:] else "auto"
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, enable_progress_bar=False
)
trainer.fit(module := Module(), range(3))
assert trainer.callback_metrics["rank"] == 0.5
save(module.model)
