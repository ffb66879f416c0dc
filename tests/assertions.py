"""Assertions that a resumed trial equals an uninterrupted one."""

from project import read_markers


def assert_same_weights(actual_trial, expected_trial, tracked_name="model", **tolerances):
    """Compare ``tracked_name`` in both trials' checkpoints: exactly, unless ``tolerances`` sets rtol and atol."""
    import torch

    actual, expected = (torch.load(trial.checkpoint)[tracked_name] for trial in (actual_trial, expected_trial))
    torch.testing.assert_close(actual, expected, **(tolerances or {"rtol": 0, "atol": 0}))


def assert_no_repeated_steps(study, trial_number=0):
    """Check that trial ``trial_number`` of the counter program ran each step once and restored its state."""
    markers = read_markers(study, trial_number)
    assert markers == list(map(str, range(len(markers))))
    assert study.trials[trial_number].value == 1
