"""Tunes a small network on the handwritten digits bundled with scikit-learn, and waits for the result."""

import torch
from sklearn.datasets import load_digits

from hopt import HyperOptArgumentParser, SlurmCluster


def train(hparams, trial):
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    loader = torch.utils.data.DataLoader(list(zip(pixels[:1300], labels[:1300], strict=True)), 64, shuffle=True)
    model = torch.nn.Sequential(
        torch.nn.Linear(64, hparams.width),
        torch.nn.ReLU(),
        torch.nn.Dropout(hparams.dropout),
        torch.nn.Linear(hparams.width, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), hparams.lr)

    for epoch in trial.resumable(range(hparams.epochs)):
        model.train()
        for inputs, targets in trial.resumable(loader):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        model.eval()
        trial.report((model(pixels[1300:]).argmax(1) == labels[1300:]).float().mean(), step=epoch)


if __name__ == "__main__":
    parser = HyperOptArgumentParser(strategy="optuna")
    parser.opt_range("--lr", type=float, default=1e-3, low=1e-4, high=1e-1, log_base=10, tunable=True)
    parser.opt_range("--dropout", type=float, default=0.1, low=0, high=0.6, tunable=True)
    parser.opt_list("--width", type=int, default=64, options=[32, 64, 128, 256], tunable=True)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--trials", type=int, default=30)
    hparams = parser.parse_args()

    cluster = SlurmCluster(hyperparam_optimizer=hparams, log_path="runs")
    cluster.job_time = "15:00"
    study = cluster.optimize_parallel_cluster_cpu(
        train, nb_trials=hparams.trials, nb_workers=2, job_name="digits", direction="maximize"
    )
    study.wait()
