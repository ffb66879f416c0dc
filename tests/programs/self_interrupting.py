"""Signals its own process once, just before safe point number ``hparams.interrupt_at``. 0 disables the signal."""

import os
import random
import signal

import numpy
import torch
from programs.helpers import append_marker

LOOP_STRUCTURE = "nested"
LOADER_WORKER_COUNT = 0
LOADER_SEED = None
SIGNAL_NAME = "SIGTERM"


class NoisyDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        inputs = torch.full((4,), float(index)) + torch.randn(4) + numpy.random.rand() + random.random()
        return inputs, inputs.sum(0, keepdim=True)


def train(hparams, trial):
    torch.manual_seed(0), numpy.random.seed(0), random.seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = torch.utils.data.DataLoader(
        NoisyDataset(),
        batch_size=3,
        shuffle=True,
        num_workers=LOADER_WORKER_COUNT,
        generator=None if LOADER_SEED is None else torch.Generator().manual_seed(LOADER_SEED),
    )
    noise_rng = numpy.random.default_rng(0)  # hopt finds this untracked generator in the caller's locals.
    state = {"total_loss": 0.0, "safe_point_count": 0}
    trial.track(model=model, optimizer=optimizer, scheduler=scheduler, state=state)

    def count_safe_point():
        state["safe_point_count"] += 1
        append_marker(trial, state["safe_point_count"])
        if state["safe_point_count"] == hparams.interrupt_at and not (trial.dir / "interrupted").exists():
            (trial.dir / "interrupted").touch()
            os.kill(os.getpid(), getattr(signal, SIGNAL_NAME))

    def run_step(inputs, targets, should_update=True):
        loss = (model(inputs + noise_rng.normal()) - targets).pow(2).mean()
        loss.backward()
        if should_update:
            optimizer.step()
            optimizer.zero_grad()
        state["total_loss"] += loss.item()
        count_safe_point()

    if LOOP_STRUCTURE == "nested":
        for epoch in trial.resumable(range(3)):
            state["total_loss"] *= 0.5
            for batch in trial.resumable(loader):
                run_step(*batch)
            scheduler.step()
            trial.report(state["total_loss"], step=epoch)
            count_safe_point()
    elif LOOP_STRUCTURE == "gradient accumulation":
        for _ in trial.resumable(range(3)):
            for batch_index, batch in trial.resumable(enumerate(loader)):
                run_step(*batch, should_update=batch_index % 2)
            scheduler.step()
            trial.report(state["total_loss"])
            count_safe_point()
    elif LOOP_STRUCTURE == "two inner loops with break":
        for _ in trial.resumable(range(2)):
            model.train()
            for batch_index, batch in trial.resumable(enumerate(loader)):
                run_step(*batch)
                if batch_index == 2:
                    break
            scheduler.step()
            trial.report(state["total_loss"])
            model.eval()
            for _, batch in trial.resumable(enumerate(loader)):
                run_step(*batch)
    elif LOOP_STRUCTURE == "non-resumable outer loop":
        for _ in range(3):
            for batch in trial.resumable(loader):
                run_step(*batch)
            scheduler.step()
            trial.report(state["total_loss"])
    else:
        raise ValueError(f"Unknown LOOP_STRUCTURE {LOOP_STRUCTURE!r}")
    return state["total_loss"]
