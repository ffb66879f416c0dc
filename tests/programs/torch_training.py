"""Trains with shuffling, augmentation in loader workers, dropout, batch norm and a learning rate scheduler."""

import os
import time

import torch
from programs.helpers import append_marker

EPOCH_COUNT = 10
SAMPLE_COUNT = 160
LOADER_WORKER_COUNT = 2
INITIAL_STEP_DELAY_S = 0.4


class NoisyDataset(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLE_COUNT

    def __getitem__(self, index):
        inputs = torch.linspace(-1, 1, 8) * (index % 7) + torch.randn(8)
        return inputs, inputs.sum(0, keepdim=True)


def get_step_delay_s(trial):
    """Return the step delay on Slurm, which lets the test interrupt the first attempt."""
    return 0 if trial.resumed else INITIAL_STEP_DELAY_S


def train(hparams, trial):
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 256), torch.nn.BatchNorm1d(256), torch.nn.Dropout(), torch.nn.Linear(256, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), getattr(hparams, "lr", 0.01))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    loader = torch.utils.data.DataLoader(NoisyDataset(), batch_size=8, shuffle=True, num_workers=LOADER_WORKER_COUNT)
    trial.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in trial.resumable(range(EPOCH_COUNT)):
        for batch_index, (inputs, targets) in trial.resumable(enumerate(loader)):
            optimizer.zero_grad()
            loss = (model(inputs) - targets).pow(2).mean()
            loss.backward()
            optimizer.step()
            append_marker(trial, len(loader) * epoch + batch_index)
            time.sleep(0 if os.environ.get("HOPT_BACKEND") else get_step_delay_s(trial))
        scheduler.step()
        trial.report(loss, step=epoch)
