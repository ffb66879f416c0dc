"""The training function of function.yaml: gradient descent on x ** 2."""


def train(config, trial):
    x = 1.0
    for step in trial.resumable(range(config.steps)):
        x -= config.optimizer.lr * 2 * x
        trial.report(x**2, step=step)
