"""The interpreter and the container in which runners and attempts start."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from hopt.store.settings import CommandProgram, RuntimeSettings, StudySettings
from hopt.util.files import BOOT_PATH

# The iteration order of a set of strings must be the same in every attempt. The user's environment takes precedence.
INTERPRETER_DEFAULTS = {"PYTHONHASHSEED": "0"}

_INTERPRETER_PATTERN = re.compile(r"\S*python[0-9.]*( +-[a-bd-ln-zA-Z]+| +-[WX] *\S+)*")
_APPTAINER_SCRIPT = 'exec "$(command -v apptainer || command -v singularity || echo apptainer)" "$@"'


def build_runner_argv(study_path: Path, settings: StudySettings) -> list[str]:
    runtime = settings.runtime
    arguments = [str(BOOT_PATH), "runner", str(study_path)]
    # Under Apptainer only the command itself runs in the container, so its image needs no Python.
    if is_pyxis_image(runtime) or (runtime.container and not isinstance(settings.program, CommandProgram)):
        argv = ["python3", *arguments] if is_wrapper_command(runtime) else build_python_argv(runtime, arguments)
        return wrap_in_container(study_path, settings, argv)
    if runtime.python_cmd and not is_wrapper_command(runtime):
        return build_python_argv(runtime, arguments)
    return [sys.executable, *arguments]


def is_wrapper_command(runtime: RuntimeSettings) -> bool:
    """Whether ``python_cmd`` must start each attempt: it is a launcher or a profiler, or exists only after staging."""
    python_cmd = runtime.python_cmd.strip()
    return bool(python_cmd) and (not _INTERPRETER_PATTERN.fullmatch(python_cmd) or "HOPT_STAGE" in python_cmd)


def build_python_argv(runtime: RuntimeSettings, arguments: list[str]) -> list[str]:
    """Return the argv that runs ``python_cmd`` with ``arguments``.

    ``python_cmd`` is shell code, as in test-tube. The shell does not interpret ``arguments``.
    """
    return ["/bin/sh", "-c", f'exec env {runtime.python_cmd or "python3"} "$@"', "-", *arguments]


def get_interpreter_argv() -> list[str]:
    """Return this process's interpreter and its flags."""
    return [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]]


def is_pyxis_image(runtime: RuntimeSettings) -> bool:
    """Whether pyxis, and not Apptainer, runs the image.

    Apptainer accepts ``.sif`` files, directories and URLs; pyxis accepts ``.sqsh`` files and ``registry#image``.
    """
    return bool(runtime.container and (runtime.container.endswith((".sqsh", ".squashfs")) or "#" in runtime.container))


def wrap_in_container(study_path: Path, settings: StudySettings, argv: list[str]) -> list[str]:
    """Return ``argv`` in the study's container, with the study, the project, the working directory and hopt mounted."""
    runtime, stage_directory = settings.runtime, os.environ.get("HOPT_STAGE", "")
    directories = [str(study_path), os.getcwd(), str(BOOT_PATH.parent), *runtime.code_roots, stage_directory]
    mounts = ",".join(f"{path}:{path}" for path in dict.fromkeys(directories) if os.path.isdir(path))
    if is_pyxis_image(runtime):  # pyxis is configured through srun options
        options = [f"--container-image={runtime.container}", f"--container-mounts={mounts}"]
        return [*options, f"--container-workdir={os.getcwd()}", *argv]
    gpu_options = ["--nv"] if settings.gpus_per_worker else []
    options = ["exec", *gpu_options, "--bind", mounts, "--pwd", os.getcwd()]
    return ["/bin/sh", "-c", _APPTAINER_SCRIPT, "-", *options, str(runtime.container), *argv]
