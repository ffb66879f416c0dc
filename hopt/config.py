"""Study files: a search of any command, or of an importable function, described in YAML."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hopt.control.study import Study
from hopt.launch.launcher import launch_study
from hopt.launch.study_file import load_study_spec


def run(path: str | Path, overrides: Sequence[str] = (), dry_run: bool = False, local: bool = False) -> Study | None:
    """Launch the study that the file at ``path`` describes, with ``key=value`` ``overrides``.

    With ``local``, run the study on this machine and return when it ends. With ``dry_run``, return None.
    """
    return launch_study(load_study_spec(Path(path), overrides, dry_run, local))
