"""Parsing metrics from the output of a command."""

import pytest

from hopt import HoptError
from hopt.runner.metric_parser import MetricParser


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("loss=0.12", ([0.12], None)),
        ("Epoch: 3 | train/loss: 9 val_loss=8 loss: -1E-3,", ([-0.001], 3)),
        ('{"loss": 1, "step": 40}', ([1], 40)),
        ("{'loss': '0.5', 'epoch': 2.0}", ([0.5], 2)),
        ("\x1b[32mloss\x1b[0m = tensor(0.25)", ([0.25], None)),
        ('{"loss": 0.5, "train": {"loss": 0.9}}', ([0.5], None)),
        ("loss = 5.0D-01.", ([0.5], None)),
        ("time to compute loss: 12.5ms", None),
        ("loss: information", None),
        ("best_loss=1 loss_fn=2", None),
    ],
)
def test_metric_parser_on_output_line_returns_values_and_step(line, expected):
    assert MetricParser(["loss"]).parse_line(line) == expected


def test_metric_parser_returns_nan_for_null_and_rejects_decimal_comma():
    assert str(MetricParser(["loss"]).parse_line('{"loss": null}')) == "([nan], None)"
    with pytest.raises(HoptError, match=r"The comma in .* is ambiguous"):
        MetricParser(["loss"]).parse_line("loss=0,5")
