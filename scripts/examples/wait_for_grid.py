"""Launches a study file from Python, waits for it, and prints each trial."""

from hopt import config

study = config.run("configs/rank_arguments.yaml")
study.wait()
for trial in study.best_trials:
    print(trial.params, trial.value)
