"""Counts steps until the file ``unblock`` exists. Returns 1 if the tracked count agrees with the loop index."""

import os
import time

from programs.helpers import append_marker


def train(hparams, trial):
    state = {"step_count": 0}
    trial.track(state=state)
    for step in trial.resumable(range(10**6)):
        state["step_count"] += 1
        append_marker(trial, step)
        if os.path.exists("unblock"):
            break
        time.sleep(0.05)
    return state["step_count"] - step
