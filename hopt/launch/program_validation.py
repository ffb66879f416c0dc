"""Validates a study file's ``command`` or ``function``, and resolves it to a program specification."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import signal
import sys
from dataclasses import replace
from importlib.machinery import PathFinder
from typing import Any

from hopt.errors import SettingError
from hopt.launch import program_inspection
from hopt.launch.study_spec import ResolvedProgram
from hopt.runner.placeholders import BUILT_IN_PLACEHOLDERS, PLACEHOLDER_PATTERN, format_value
from hopt.search.space import Space
from hopt.store.settings import CommandProgram, FunctionProgram, RuntimeSettings, StudySettings
from hopt.util.validation import format_suggestion, parse_mapping, parse_string_list

_SHELLS = ("sh", "bash", "dash", "zsh")
_SHELL_OPERATORS = ("&&", "||", "|", ";", ">", ">>", "<", "2>&1", "&")


def resolve_program(
    config: dict[str, Any], space: Space, fixed_params: dict[str, Any], metric_names: list[str], settings: StudySettings
) -> ResolvedProgram:
    if bool(config.get("command")) == bool(config.get("function")):
        raise SettingError("A study file needs either `command` or `function`.")
    runtime = replace(
        settings.runtime,
        working_directory=settings.runtime.working_directory or os.getcwd(),
        python_executable=sys.executable,
        import_path=program_inspection.get_import_path(),
        env=_parse_env(config.get("env"), [*space.shape, *fixed_params]),
    )
    if config.get("function"):
        if config.get("stop_signal"):
            raise SettingError("stop_signal is for commands. A function pauses in trial.resumable.")
        return _resolve_function(FunctionProgram(fixed_params, metric_names, str(config["function"])), runtime)
    if not metric_names and (settings.search.strategy == "optuna" or settings.search.rungs):
        raise SettingError(
            "Optuna and early stopping need an objective. Add `metric: {name: ...}`, as the command prints it."
        )
    argv = _parse_command(config["command"], space, fixed_params)
    program = CommandProgram(fixed_params, metric_names, argv, _parse_stop_signal(config.get("stop_signal")))
    return _resolve_command(program, replace(settings, runtime=runtime), space)


def _parse_env(env_config: Any, parameter_names: list[str]) -> dict[str, str]:
    env = {}
    for name, value in parse_mapping("env", env_config).items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise SettingError(f"{name!r} in env is not a valid variable name.")
        env[name] = value if isinstance(value, str) else "" if value is None else json.dumps(value)
        _parse_placeholders(env[name], parameter_names)
    return env


def _resolve_function(program: FunctionProgram, runtime: RuntimeSettings) -> ResolvedProgram:
    module_name, _, attribute = program.function_name.partition(":")
    if not (module_name and attribute):
        raise SettingError(f"function must be package.module:name, not {program.function_name!r}.")
    import_path = [runtime.working_directory, *runtime.import_path]
    module_path = _find_module_path(module_name, [*import_path, *sys.path])
    has_other_environment = runtime.container or runtime.staged_archives or runtime.python_cmd
    if not has_other_environment and not (
        module_path
        and (
            not module_path.endswith(".py") or program_inspection.is_name_defined(module_path, attribute.split(".")[0])
        )
    ):
        cause = f"{module_path} defines no {attribute!r}" if module_path else f"there is no module {module_name!r} here"
        raise SettingError(
            f"The function {program.function_name} cannot be found: {cause}. Run hopt from the project's directory."
        )
    code_roots = program_inspection.get_code_roots(runtime.working_directory, import_path)
    runtime = replace(
        runtime,
        import_path=import_path,
        code_roots=code_roots,
        python_cmd=runtime.python_cmd or program_inspection.get_default_python_cmd(),
        # The function receives an OmegaConf config.
        preload_modules=sorted({"omegaconf", *program_inspection.find_preload_modules(code_roots, module_path)}),
    )
    return ResolvedProgram(program, runtime)


def _find_module_path(module_name: str, directories: list[str]) -> str | None:
    """Locate ``module_name`` without importing its parent packages."""
    spec = None
    for component in module_name.split("."):
        if not (spec := PathFinder.find_spec(component, directories)):
            break
        directories = list(spec.submodule_search_locations or ())
    return spec.origin if spec else None


def _resolve_command(program: CommandProgram, settings: StudySettings, space: Space) -> ResolvedProgram:
    runtime, resources, argv = settings.runtime, settings.resources, program.argv
    passed_text = " ".join([*argv, *runtime.env.values()])
    if unused_names := [name for name in space.shape if f"{{{name}}}" not in passed_text and "{params}" not in argv]:
        print(
            f"Warning: the command never receives {', '.join(unused_names)}, so trials that differ only "
            "in these parameters are duplicates."
        )
    # Setup lines, modules, a container or an archive can provide files that do not exist on the launch host.
    if not (resources.setup_commands or resources.modules or runtime.container or runtime.staged_archives):
        _validate_command_exists(argv, runtime.working_directory)
    paths = [os.path.join(runtime.working_directory, argument) for argument in argv]
    script_directories = [
        os.path.dirname(path) for path in paths if path.endswith((".py", ".sh")) and os.path.isfile(path)
    ]
    code_roots = program_inspection.get_code_roots(
        runtime.working_directory, [*script_directories, *runtime.import_path]
    )
    return ResolvedProgram(program, replace(runtime, python_cmd="", code_roots=code_roots))


def _parse_command(command: Any, space: Space, fixed_params: dict[str, Any]) -> list[str]:
    argv = parse_string_list("command", command) if isinstance(command, list) else _split_command(str(command))
    # YAML folds a backslash and a line break into an escaped space, which becomes a blank argument.
    argv = [os.path.expanduser(argument) for argument in argv if argument.strip() or not argument]
    values_by_name = {dimension.name: getattr(dimension, "options", []) for dimension in space.dimensions}
    values_by_name |= {name: [value] for name, value in fixed_params.items()}
    for index, argument in enumerate(argv):
        if argument in _SHELL_OPERATORS:
            raise SettingError(
                f"The command contains {argument!r}, but no shell runs it. Put the lines in a script, or in "
                "cluster.setup."
            )
        placeholder_names = [] if argument == "{params}" else _parse_placeholders(argument, list(values_by_name))
        is_shell_code = index > 1 and re.fullmatch(r"-\w*c", argv[index - 1]) and os.path.basename(argv[0]) in _SHELLS
        for name in placeholder_names if is_shell_code else ():
            if any(shlex.quote(text := format_value(value)) != text for value in values_by_name.get(name, ())):
                raise SettingError(
                    f"{{{name}}} would become shell code. Pass it as an argument: bash -c '... \"$1\"' - {{{name}}}"
                )
    return ["env", *argv] if re.match(r"\w+=", argv[0]) else argv


def _split_command(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\\n", " "))
    except ValueError as error:
        raise SettingError(f"The command cannot be split into arguments: {error}.") from None


def _parse_placeholders(text: str, parameter_names: list[str]) -> list[str]:
    """Validate the placeholders in ``text``, and return their names."""
    for match in re.finditer(r"\$\{([\w.-]+)\}|(?<![${])\{([\w.-]+)[:!][^ {}]*\}", text):
        if (name := match[1] or match[2]) in parameter_names:
            raise SettingError(f"{match[0]} would reach the program unchanged. Write {{{name}}}.")
    placeholder_names = [match["name"] for match in PLACEHOLDER_PATTERN.finditer(text) if match["name"]]
    for name in placeholder_names:
        if name in parameter_names and name in BUILT_IN_PLACEHOLDERS:
            raise SettingError(f"{{{name}}} is both a parameter and one of hopt's placeholders. Rename the parameter.")
        if name not in parameter_names and name not in BUILT_IN_PLACEHOLDERS:
            hint = format_suggestion(name, [*parameter_names, *BUILT_IN_PLACEHOLDERS])
            hint = "{params} must be a separate argument." if name == "params" else hint
            raise SettingError(f"There is no placeholder {{{name}}}. {hint} For literal braces write {{{{{name}}}}}.")
    return placeholder_names


def _validate_command_exists(argv: list[str], working_directory: str) -> None:
    search_path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    executable = os.path.join(working_directory, argv[0]) if "/" in argv[0] else argv[0]
    if not PLACEHOLDER_PATTERN.search(executable) and not shutil.which(executable, path=search_path):
        raise SettingError(f"The command {argv[0]!r} is not on the PATH, or is not executable.")
    for script in argv[1:2]:
        if re.fullmatch(r"[\w./-]+\.(py|sh)", script) and not os.path.exists(os.path.join(working_directory, script)):
            raise SettingError(
                f"The command refers to {script}, which is not in {working_directory}. Paths are relative to the "
                "working directory."
            )


def _parse_stop_signal(value: Any) -> str | None:
    valid_names = [member.name for member in signal.Signals if member not in (signal.SIGKILL, signal.SIGSTOP)]
    signal_name = value and "SIG" + str(value).upper().removeprefix("SIG")
    if signal_name and signal_name not in valid_names:
        raise SettingError(
            f"stop_signal cannot be {value!r}. Use a signal that the command handles, such as USR1 or TERM."
        )
    return signal_name or None
