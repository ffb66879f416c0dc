"""A Lightning script that does not call hopt. It sends itself SIGTERM at global step ``hparams.interrupt_at``."""

import os
import signal
import time

import lightning
import torch

EPOCH_COUNT = 3
TRAINER_OPTIONS = {}


class Model(lightning.LightningModule):
    def __init__(self, lr, interrupt_at):
        super().__init__()
        self.lr, self.interrupt_at = lr, interrupt_at
        self.network = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(), torch.nn.Linear(16, 1))

    def training_step(self, inputs, batch_index):
        if self.global_rank == 0:
            with open(os.environ["HOPT_TRIAL_DIR"] + "/markers", "a") as file:
                print(self.global_step, file=file)
        if self.global_step == self.interrupt_at:
            os.kill(os.getpid(), signal.SIGTERM)
        if "HOPT_BACKEND" not in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(1)  # The delay lets the test preempt the first Slurm allocation.
        return (self.network(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean()

    def validation_step(self, inputs, batch_index):
        self.log("val_loss", (self.network(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]


def train(hparams):
    lightning.seed_everything(0)
    dataset, model = torch.randn(16, 4), Model(0.01, hparams.interrupt_at)
    trainer = lightning.Trainer(
        max_epochs=EPOCH_COUNT, logger=False, enable_checkpointing=False, enable_progress_bar=False, **TRAINER_OPTIONS
    )
    trainer.fit(
        model,
        torch.utils.data.DataLoader(dataset, 4, shuffle=True, num_workers=1),
        torch.utils.data.DataLoader(dataset, 8),
    )
    return sum(parameter.sum().item() for parameter in model.parameters())
