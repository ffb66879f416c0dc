"""Opens stored/format-1-optuna.tar.gz. The study's code snapshot includes the script that created it."""

import importlib.util
import sys

import hopt


def open_optuna_study(project):
    """Extract the study, and relocate the paths in its job script and its events to this installation."""
    project.extract_stored_study("format-1-optuna.tar.gz")
    directory = project.path / "runs/stored/version_0"
    replacements = {
        "/example/project": project.path,
        "/example/env": sys.prefix,
        "/example/hopt/hopt": hopt.__path__[0],
    }
    for path in (directory / "job.sbatch", *directory.glob("events/0/*")):
        text = path.read_text()
        for stored_path, relocated_path in replacements.items():
            text = text.replace(stored_path, str(relocated_path))
        path.write_text(text)
    # The other paths of study.json are keys of the code snapshot, and need not exist.
    settings_path = directory / "study.json"
    settings_path.write_text(settings_path.read_text().replace('"cwd": "/example/project"', f'"cwd": "{project.path}"'))
    return hopt.Study(directory)


def load_training_module(study):
    """Load the snapshot's module that launch.pkl refers to as ``training``."""
    spec = importlib.util.spec_from_file_location("training", study.path / "code/0/example/project/training.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
