"""Runs loops with pauses, and compares each result with that of a run without ``trial.resumable``."""

import re

from project import load_program


def list_loop_names(source):
    return re.findall(r"^def (run_\w+)\(loop, step\)", source, re.MULTILINE)


def find_inexact_loops(project, source, loop_names, pause_steps, rank_count=1, unrestored_names=()):
    """Return a description of each trial that failed, never paused, repeated a step or gave another result."""
    space = {"loop_name": loop_names, "pause_step": [0, *pause_steps]}
    settings = {"tasks_per_node": rank_count}
    study = project.launch_study(source + load_program("loop_runner"), space, settings=settings, nb_workers=2)
    study.wait(360)
    expected_results, failures = {}, []
    for trial in study.trials:
        loop_name = trial.params["loop_name"]
        results = [path.read_text() for path in sorted(trial.dir.glob("result-*"))]
        if trial.state != "completed":
            failures.append(f"{trial.params}: {trial.error}")
        elif not trial.params["pause_step"]:
            expected_results[loop_name] = results
        elif len(trial.attempts) < 2 or trial.unrestored_variables != list(unrestored_names):
            failures.append(f"{trial.params}: {len(trial.attempts)} attempts, unrestored {trial.unrestored_variables}")
        elif results != expected_results.get(loop_name):
            failures.append(f"{trial.params}: {results!r:.400} instead of {expected_results.get(loop_name)!r:.400}")
    assert len(study.trials) == len(loop_names) * (1 + len(pause_steps))
    return failures
