"""The program of an optimize call: the launcher's script, to be run again, or else the pickled function."""

from __future__ import annotations

import os
import shlex
import sys
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hopt.errors import SettingError
from hopt.launch import program_inspection
from hopt.launch.study_spec import ResolvedProgram
from hopt.runner import launch_values
from hopt.runner.entry_point import TrainFunctionCall, count_arguments, get_function_name
from hopt.search.space import Space
from hopt.store.settings import PickledProgram, RuntimeSettings, ScriptProgram, StudySettings

_LAUNCHER_ID = os.urandom(6).hex()


@dataclass
class OptimizeCall:
    """The training function of an optimize call, and its search space."""

    train_call: TrainFunctionCall
    strategy: str
    space: Space
    has_explicit_trials: bool = False  # whether the only parameter's options are complete sets of values
    is_parsed_by_hopt: bool = True  # whether hparams came from hopt's parser, which records its results
    should_store_return_value: bool = False
    script_name: str | None = None
    rerun_script: bool | None = None
    cluster_attributes: dict[str, Any] = field(default_factory=dict)  # used by attempts that do not run the script
    checkpoint_callbacks: dict[str, Any] = field(default_factory=dict)  # keyed by setter name; used with a pickled call


class CallPosition(NamedTuple):
    """Identifies one of a process's optimize calls."""

    occurrence: int  # the 1-based index among the calls with the same job name
    earlier_study_paths: list[str | None]  # one entry for each earlier call

    @property
    def call_index(self) -> int:
        return len(self.earlier_study_paths)


def resolve_program(call: OptimizeCall, position: CallPosition, settings: StudySettings) -> ResolvedProgram:
    count_arguments(call.train_call.function, call.train_call.second_argument)  # raises for an unsupported signature
    trial_length = settings.search.trial_length
    if isinstance(trial_length, str) and not hasattr(call.train_call.hparams, trial_length):
        raise SettingError(f"trial_length refers to the argument {trial_length!r}, which the parser does not have.")
    argv = None if call.rerun_script is False else program_inspection.get_script_argv()
    if call.rerun_script and not argv and not call.script_name:
        raise SettingError("rerun_script is True, but this process has no script. Leave it None, or set script_name.")
    runtime = replace(
        settings.runtime, python_executable=sys.executable, import_path=program_inspection.get_import_path()
    )
    if argv or (call.script_name and call.rerun_script is not False):
        return _resolve_script(call, position, runtime, argv or [])
    return _resolve_pickled_function(call, position, runtime)


def _resolve_script(
    call: OptimizeCall, position: CallPosition, runtime: RuntimeSettings, argv: list[str]
) -> ResolvedProgram:
    program = ScriptProgram(
        function_name=get_function_name(call.train_call.function),
        launcher_id=_LAUNCHER_ID,
        call_occurrence=position.occurrence,
        should_store_return_value=call.should_store_return_value,
        argv=argv,
        call_index=position.call_index,
        earlier_study_paths=position.earlier_study_paths,
    )
    runtime = replace(
        runtime,
        # A script that changes its working directory does so again in each attempt.
        working_directory=runtime.working_directory or program_inspection.INITIAL_WORKING_DIRECTORY,
        python_cmd=runtime.python_cmd or program_inspection.get_default_python_cmd(),
    )
    if call.script_name:
        program, runtime = _apply_script_name(program, runtime, call.script_name)
    script_path = None if program.argv[0] == "-m" else program.argv[0]
    main_directory = os.path.dirname(script_path or getattr(sys.modules["__main__"], "__file__", ""))
    namespace = None if call.is_parsed_by_hopt else call.train_call.hparams
    serialized_values = launch_values.serialize_script_values(call.space, call.has_explicit_trials, namespace)
    return ResolvedProgram(
        program, _add_code_roots_and_preloads(runtime, main_directory, script_path), serialized_values
    )


def _apply_script_name(
    program: ScriptProgram, runtime: RuntimeSettings, script_name: str
) -> tuple[ScriptProgram, RuntimeSettings]:
    """Combine ``python_cmd`` and ``script_name``.

    test-tube concatenated the two values, so either can contain interpreter flags or ``-m``.
    """
    python_cmd, arguments = (
        runtime.python_cmd,
        [script_name] if os.path.isfile(script_name) else shlex.split(script_name),
    )
    if python_cmd.endswith(" -m"):
        python_cmd, arguments = python_cmd.removesuffix(" -m"), ["-m", *arguments]
    script_index = next(
        (index for index, argument in enumerate(arguments) if argument == "-m" or not argument.startswith("-")), None
    )
    if script_index is None or (arguments[script_index] != "-m" and not os.path.isfile(arguments[script_index])):
        raise SettingError(f"script_name is {script_name!r}, and there is no such file. Pass a script, or '-m module'.")
    argv, import_path = [*arguments[script_index:], *program_inspection.get_original_arguments()], runtime.import_path
    if argv[0] != "-m":
        argv[0] = os.path.abspath(argv[0])
        import_path = [os.path.dirname(argv[0]), *import_path]
    script_argument_count = 2 if argv[0] == "-m" else 1
    if argv[:script_argument_count] != program.argv[:script_argument_count]:
        # script_name refers to another script, whose first optimize call is used.
        program = replace(program, function_name="", call_index=0, call_occurrence=1, earlier_study_paths=[])
    python_cmd = " ".join([python_cmd, *arguments[:script_index]])
    return replace(program, argv=argv), replace(runtime, python_cmd=python_cmd, import_path=import_path)


def _resolve_pickled_function(call: OptimizeCall, position: CallPosition, runtime: RuntimeSettings) -> ResolvedProgram:
    print("There is no script to run again, so the function is serialized with pickle.")
    train_call = call.train_call
    program = PickledProgram(
        function_name=get_function_name(train_call.function),
        launcher_id=_LAUNCHER_ID,
        call_occurrence=position.occurrence,
        should_store_return_value=call.should_store_return_value,
    )
    runtime = _add_code_roots_and_preloads(replace(runtime, working_directory=runtime.working_directory or os.getcwd()))
    pickled_call = launch_values.PickledCall(
        train_call.function,
        train_call.hparams,
        train_call.second_argument.value,
        call.cluster_attributes,
        call.checkpoint_callbacks,
    )
    return ResolvedProgram(
        program, runtime, launch_values.serialize_call(call.space, call.has_explicit_trials, pickled_call)
    )


def _add_code_roots_and_preloads(
    runtime: RuntimeSettings, main_directory: str = "", script_path: str | None = None
) -> RuntimeSettings:
    code_roots = program_inspection.get_code_roots(main_directory or runtime.working_directory, runtime.import_path)
    preload_modules = program_inspection.find_preload_modules(code_roots, script_path)
    return replace(runtime, code_roots=code_roots, preload_modules=preload_modules)
