"""Handles an optimize call: launches a study in the launcher, and runs the trial when an attempt reruns the script."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from hopt.control.study import Study
from hopt.errors import HoptError
from hopt.launch.launcher import launch_study
from hopt.launch.optimize_call import CallPosition, OptimizeCall, resolve_program
from hopt.launch.study_spec import ProgramResolver, StudySpec
from hopt.protocol.attempt_spec import RankOutcome
from hopt.runner import launch_values
from hopt.runner.attempt import run_attempt_and_exit
from hopt.runner.entry_point import call_train_function, get_function_name
from hopt.search.space import Space
from hopt.store.settings import OptimizeCallProgram, ScriptProgram, StudySettings
from hopt.store.study_directory import StudyDirectory
from hopt.trial.context import AttemptContext, get_current_context
from hopt.util.files import list_versions

_study_paths: list[str | None] = []  # one entry for each optimize call that this process has made
_call_counts: Counter[str] = Counter()  # keyed by job name


def handle_optimize_call(
    call: OptimizeCall, name: str, log_path: str | os.PathLike[str], build_spec: Callable[[ProgramResolver], StudySpec]
) -> Study | None:
    """Return the study of ``call``. In an attempt of that same study, run the trial and exit instead."""
    _call_counts[name] += 1
    position = CallPosition(_call_counts[name], list(_study_paths))
    _study_paths.append(None)
    if context := get_current_context():
        return _run_trial_or_find_study(context, call, position, name, log_path)
    study = launch_study(build_spec(partial(resolve_program, call, position)))
    _study_paths[position.call_index] = str(study.path) if study else None
    return study


def _run_trial_or_find_study(
    context: AttemptContext, call: OptimizeCall, position: CallPosition, job_name: str, log_path: str | os.PathLike[str]
) -> Study | None:
    program = context.settings.program
    if not isinstance(program, ScriptProgram) or context.is_function_started:
        raise HoptError("A trial cannot launch a study. Keep optimize calls under `if __name__ == '__main__':`.")
    # A loop of launches can change its order or skip finished studies, so a call is identified by its job name first.
    # The call index is used only if the name changes between runs, as with a timestamp.
    if (job_name, position.occurrence) != (context.settings.name, program.call_occurrence):
        parent_directory = Path(os.path.expanduser(log_path), job_name)
        if sibling_path := _find_sibling_study(parent_directory, program.launcher_id, position.occurrence):
            return Study(sibling_path)
        if position.call_index != program.call_index or job_name == context.settings.name:
            study_path = (
                program.earlier_study_paths[position.call_index] if position.call_index < program.call_index else None
            )
            return Study(study_path) if study_path else None
    run_attempt_and_exit(context, lambda: _run_trial(context, program, call))


def _find_sibling_study(parent_directory: Path, launcher_id: str, occurrence: int) -> Path | None:
    """Return the study in ``parent_directory`` whose program has ``launcher_id`` and ``occurrence``, or None."""
    for version in reversed(list_versions(parent_directory)):
        directory = StudyDirectory(parent_directory / f"version_{version}")
        with suppress(OSError, HoptError):
            program = StudySettings.load(directory.settings_path).program
            if isinstance(program, OptimizeCallProgram) and (program.launcher_id, program.call_occurrence) == (
                launcher_id,
                occurrence,
            ):
                return directory.path
    return None


def _run_trial(context: AttemptContext, program: ScriptProgram, call: OptimizeCall) -> RankOutcome:
    expected_name, expected_shape = program.function_name, Space.from_json(context.settings.search.space).shape
    function_name, space_shape = get_function_name(call.train_call.function), call.space.shape
    is_original_code = context.spec.code_version == 0
    if space_shape != expected_shape or (expected_name and function_name != expected_name and is_original_code):
        raise HoptError(
            f"The study was launched with {expected_name} over {expected_shape}, but in this attempt the script "
            f"requests {function_name} over {space_shape}. The script must make the same optimize calls in every "
            "run; or set cluster.rerun_script = False."
        )
    hparams = call.train_call.hparams
    if not call.is_parsed_by_hopt and hparams is not None and is_original_code:
        launch_values.restore_namespace(context, hparams)
    launch_values.apply_trial_params(context, hparams, call.space.dimensions, should_reapply=False)
    return call_train_function(context, call.train_call)
