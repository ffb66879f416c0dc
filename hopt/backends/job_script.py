"""A job script's body, the same on every backend: set up the environment, then start one of boot.py's roles."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path

from hopt.store.settings import StudySettings
from hopt.util.files import BOOT_PATH

_MODULE_INIT_SCRIPT = """\
# `module` is a shell function, which a job inherits only if the submitting shell exported it.
for init_script in /etc/profile.d/{modules,lmod,z00_lmod}.sh /usr/share/[mM]odules/init/bash; do
    type module >/dev/null 2>&1 || { [ -r "$init_script" ] && . "$init_script"; }
done"""

_CONDA_ACTIVATE_SCRIPT = """\
# `source activate NAME` refers to conda's script, which the launcher's virtual environment would shadow.
source() {
    [ "$1" = activate ] && for directory in ${PATH//:/ } .; do
        [ -f "$directory/activate" ] && [ ! -e "$directory/../pyvenv.cfg" ] && set -- "$directory/activate" "${@:2}" && break
    done
    builtin source "$@"
}"""  # noqa: E501


def render_worker_body(study_path: Path, settings: StudySettings, settings_version: int) -> list[str]:
    return render_job_body(study_path, settings, ["worker", str(study_path), settings.id, str(settings_version)])


def render_job_body(study_path: Path, settings: StudySettings, boot_arguments: list[str]) -> list[str]:
    runtime, resources = settings.runtime, settings.resources
    # The launcher's paths may not exist if the study was moved to another machine.
    python_executable = runtime.python_executable if os.path.exists(runtime.python_executable) else sys.executable
    working_directory = runtime.working_directory if os.path.isdir(runtime.working_directory) else str(study_path)
    lines = [
        "# The walltime warning must not terminate this shell before the worker has installed its handler.",
        "trap '' USR1",
        f"cd {shlex.quote(working_directory)} || exit 1",
        f'export PATH={shlex.quote(os.path.dirname(python_executable))}:"$PATH"',
    ]
    if resources.modules:
        lines += ["", _MODULE_INIT_SCRIPT]
        for module in resources.modules:
            error_message = shlex.quote(f"hopt: `module load {module}` failed. Check the name with `module avail`.")
            lines.append(f"module load {shlex.join(module.split())} || {{ echo {error_message} >&2; exit 1; }}")
    is_virtual_environment = Path(python_executable).parents[1].joinpath("pyvenv.cfg").exists()
    if is_virtual_environment and "source activate " in "\n".join(resources.setup_commands):
        lines += ["", _CONDA_ACTIVATE_SCRIPT]
    if resources.setup_commands:
        lines += ["", *resources.setup_commands]
    return [
        *lines,
        "",
        "# Use the launcher's interpreter, unless it is not accessible on this node.",
        f"hopt=({shlex.join([python_executable, str(BOOT_PATH)])})",
        '[ -x "${hopt[0]}" ] && [ -r "${hopt[1]}" ] || hopt=(python3 -m hopt.boot)',
        f'exec "${{hopt[@]}}" {shlex.join(boot_arguments)}',
        "",
    ]
