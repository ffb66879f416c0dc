"""Reports a decreasing loss for 50 resumable epochs. The loss is lowest at x = 0.3."""

import time

from programs.helpers import append_marker

INITIAL_EPOCH_DELAY_S = 0


def train(hparams, trial):
    trial.track(state={})
    for epoch in trial.resumable(range(50)):
        append_marker(trial, epoch)
        trial.report((hparams.x - 0.3) ** 2 + 1 / (epoch + 1), step=epoch)
        time.sleep(0 if trial.resumed else INITIAL_EPOCH_DELAY_S)
