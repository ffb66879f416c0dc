"""Runs the loop ``hparams.loop_name``, and requests a pause at step ``hparams.pause_step`` and three steps later.

With a ``pause_step`` of 0 the loop uses ``iter`` instead of ``trial.resumable``, which gives the expected result.
"""

import os
import random
import signal
import sys

import numpy


def train(hparams, trial):
    counter_path = trial.dir / f"step-count-{trial.rank}"

    def count_step():
        with counter_path.open("a") as file:
            file.write(".")
        if hparams.pause_step and counter_path.stat().st_size in (hparams.pause_step, hparams.pause_step + 3):
            os.kill(os.getpid(), signal.SIGUSR1)

    random.seed(trial.rank), numpy.random.seed(trial.rank)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(trial.rank)
    result = globals()[hparams.loop_name](trial.resumable if hparams.pause_step else iter, count_step)
    (trial.dir / f"result-{trial.rank}").write_text(repr((result, counter_path.stat().st_size)))
