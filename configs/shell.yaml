# A shell script as a trial: searched, stopped early, paused and resumed.
name: shell
log_path: runs
command: bash configs/programs/descend.sh {rate} {epochs} {dir}
metric: {name: val_loss, direction: minimize}
stop_signal: USR1
search: {strategy: optuna, nb_trials: 20, nb_workers: 2, trial_length: epochs}
space:
  rate: {low: 0.01, high: 1.0, log: true}
  epochs: 50
cluster: {job_time: 30:00}
