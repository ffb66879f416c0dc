# An importable function as a trial. It receives the nested parameters as a config object.
name: function
log_path: runs
function: configs.programs.quadratic:train
search: {strategy: random_search, nb_trials: 8, nb_workers: 2, seed: 0}
space:
  optimizer:
    lr: {low: 1e-3, high: 0.4, log: true}
  steps: 20
