"""The messages between a worker, its runners, their attempts and its Optuna process."""
