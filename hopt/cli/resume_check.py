"""``hopt debug --check-resume``: compares the first steps of a trial with and without pauses."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from hopt.cli.debug import TrialCopy
from hopt.control.study import Study
from hopt.errors import HoptError
from hopt.store.settings import CommandProgram
from hopt.trial.checkpoint.resume_check import CHECK_VARIABLE, DIGEST_PREFIX, read_recorded_states
from hopt.util.files import read_last_lines
from hopt.util.formatting import format_count

_MAX_LISTED_PATHS = 5


class _Run(NamedTuple):
    trial_copy: TrialCopy
    pause_count: int
    values: dict[tuple[int, str], str]  # by the number of completed steps and the path


def check_resume(study: Study, trial_number: int, step_count: int) -> int:
    """Print the result of the comparison over ``step_count`` steps, and return the exit status."""
    if isinstance(study.get_status().store.settings.program, CommandProgram):
        raise HoptError("--check-resume needs a Python function. This study runs a command, which saves its own state.")
    print("Running without pauses.", flush=True)
    reference = _run_steps(TrialCopy(study, trial_number), [], step_count)
    if not (step_count := max((step for step, _ in reference.values), default=0)):
        print("The trial has no safe point after a step. Wrap its training loop in trial.resumable.")
        return 1
    print("Running with pauses.", flush=True)
    pause_steps = sorted({1, max(1, step_count // 2), max(1, step_count - 1)})
    runs = [reference, paused := _run_steps(TrialCopy(study, trial_number), pause_steps, step_count)]
    differences, unstable_keys = list(_find_differences(reference, paused)), set()
    if differences:
        print("Running without pauses again, to exclude values such as timestamps.", flush=True)
        runs.append(_run_steps(TrialCopy(study, trial_number), [], step_count))
        unstable_keys = set(_find_differences(reference, runs[-1]))
    for run in runs:
        shutil.rmtree(run.trial_copy.directory.path, ignore_errors=True)
    unstable_paths = {path for _, path in unstable_keys}
    if unstable_data := [
        key for key in differences if key in unstable_keys and reference.values.get(key, "").startswith(DIGEST_PREFIX)
    ]:
        print(f"Not deterministic: even without pauses, {_describe_difference(unstable_data, reference, runs[-1])}")
    elif differences := [key for key in differences if key[1] not in unstable_paths]:
        print(f"Not equal: with pauses, {_describe_difference(differences, reference, paused)}")
    elif not paused.pause_count:
        print(f"Not checked: the trial did not pause within {step_count} steps. Increase --steps.")
    else:
        print(f"Equal: {format_count(step_count, 'step')}, with {format_count(paused.pause_count, 'pause')}.")
        if unstable_paths:
            listed_paths = ", ".join(sorted(unstable_paths)[:_MAX_LISTED_PATHS])
            print(f"Not compared, because they differ in every run: {listed_paths}.")
        return 0
    return 1


def _run_steps(trial_copy: TrialCopy, pause_steps: list[int], step_count: int) -> _Run:
    """Run attempts until one ends without a pause."""
    directory, attempt_index = trial_copy.trial_directory, 0
    while True:
        log_path = directory.get_log_path(attempt_index)
        if trial_copy.run_attempt(attempt_index, {CHECK_VARIABLE: json.dumps([pause_steps, step_count])}, log_path):
            raise HoptError(
                f"Attempt {attempt_index} failed. Its output is in {log_path}:\n"
                + "\n".join(read_last_lines(log_path, 2))
            )
        checkpoint = directory.find_newest_checkpoint()
        if not checkpoint or checkpoint.is_final or checkpoint.key[0] != attempt_index:
            break
        attempt_index += 1
    states = read_recorded_states(directory.path)
    values = {(state.step_count, path): text for state in states for path, text in state.values.items()}
    last_step = max((state.step_count for state in states), default=0)
    values |= {
        (last_step, f"the report at step {step:g}"): repr(value)
        for step, value in directory.read_curve(range(attempt_index + 1))
    }
    return _Run(trial_copy, attempt_index, values)


def _find_differences(run: _Run, other_run: _Run) -> Iterator[tuple[int, str]]:
    keys = sorted(run.values | other_run.values, key=lambda key: key[0])
    return (key for key in keys if run.values.get(key) != other_run.values.get(key))


def _describe_difference(keys: list[tuple[int, str]], expected_run: _Run, actual_run: _Run) -> str:
    step_count, path = keys[0]
    expected_text, actual_text = (run.values.get(keys[0], "absent") for run in (expected_run, actual_run))
    other_paths = [other_path for other_count, other_path in keys[1:] if other_count == step_count]
    return f"after {format_count(step_count, 'step')} {path} is {actual_text} instead of {expected_text}." + (
        f" Also different: {', '.join(other_paths[:_MAX_LISTED_PATHS])}." if other_paths else ""
    )
