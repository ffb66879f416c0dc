"""A user's project directory, and functions that observe the studies launched from it."""

import ast
import json
import re
import shutil
import socket
import subprocess
import sys
import tarfile
from pathlib import Path
from textwrap import dedent

from slurm_test_cluster import wait_until

from hopt import Study
from hopt.control.status_format import format_status

REPOSITORY_ROOT = Path(__file__).parent.parent
MAIL_SETTINGS = {"email": "me@example.org", "notify_on_end": True, "notify_on_fail": True}
HOLD_SETTINGS = {"slurm_commands": [("hold", True, "")]}

LAUNCHER_TEMPLATE = """
import json, os, pathlib, signal, sys, time
from hopt import HyperOptArgumentParser, SlurmCluster

{helpers}

{program}

if __name__ == "__main__":
    parser = HyperOptArgumentParser(strategy={strategy!r})
    for name, values in {space!r}.items():
        if isinstance(values, tuple):
            parser.opt_range("--" + name, low=values[0], high=values[1], tunable=True)
        else:
            parser.opt_list("--" + name, options=values, tunable=True)
    cluster = SlurmCluster(parser.parse_args(), "runs")
    for name, value in {settings!r}.items():
        setattr(cluster, name, value)
    search_options = {{**{search_options!r}, **globals().get("SEARCH_OPTIONS", {{}})}}
    cluster.optimize_parallel_cluster_{device}(train, job_name={name!r}, **search_options)
"""

TEST_TUBE_HEADER = """
import argparse, enum, functools, json, os, pathlib, sys, time
from hopt import Experiment, HyperOptArgumentParser
from hopt.hpc import SlurmCluster

def record_values(*values):
    with open(os.environ["HOPT_TRIAL_DIR"] + "/markers", "a") as file:
        print(repr(values), file=file)

parser = HyperOptArgumentParser(strategy="grid_search")
parser.opt_list("--depth", type=int, default=1, options=[2, 4], tunable=True)
"""


def load_program(name, **constants):
    """Return the source of programs/``name``.py, followed by assignments that override its ``constants``."""
    source = (REPOSITORY_ROOT / f"tests/programs/{name}.py").read_text()
    # The launcher script includes the source of programs/helpers.py, so the import is removed.
    source = re.sub(r"^from programs\.helpers import .*\n", "", source, flags=re.MULTILINE)
    for constant_name, value in constants.items():
        assert re.search(rf"^{constant_name} = ", source, re.MULTILINE), (
            f"programs/{name}.py does not define {constant_name}"
        )
        source += f"{constant_name} = {value!r}\n"
    return source


class Project:
    def __init__(self, path):
        self.path = path

    def write_file(self, relative_path, text):
        (path := self.path / relative_path).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text))
        return path

    def copy_example_configs(self):
        shutil.copytree(REPOSITORY_ROOT / "configs", self.path / "configs")

    def extract_stored_study(self, archive_name):
        with tarfile.open(REPOSITORY_ROOT / "tests/stored" / archive_name) as archive:
            archive.extractall(self.path, filter="tar")

    def run_command(self, *argv, expected_status=0, **options):
        result = subprocess.run(list(map(str, argv)), cwd=self.path, capture_output=True, text=True, **options)
        assert expected_status is None or result.returncode == expected_status, result.stdout + result.stderr
        return result

    def run_python(self, *argv, **options):
        return self.run_command(sys.executable, *argv, **options)

    def run_hopt(self, *argv, **options):
        return self.run_command("hopt", *argv, stdin=subprocess.DEVNULL, **options)

    def run_hopt_json(self, *argv):
        return json.loads(self.run_hopt(*argv, "--json").stdout)

    def run_test_tube_script(self, source, *argv):
        """Run ``source``, after ``TEST_TUBE_HEADER``, as the script s.py."""
        return self.run_python(self.write_file("s.py", TEST_TUBE_HEADER + dedent(source)), *argv)

    def write_launcher(
        self, program, space=None, strategy="grid_search", settings=None, name="s", device="cpu", **search_options
    ):
        """Write a script that launches a search of ``program``'s ``train``. In ``space``, a tuple is a range.

        ``program`` may use the functions of programs/helpers.py, and define further options in ``SEARCH_OPTIONS``.
        """
        source = LAUNCHER_TEMPLATE.format(
            helpers=load_program("helpers"),
            program=dedent(program),
            space=space or {},
            strategy=strategy,
            settings=settings or {},
            search_options=search_options,
            name=name,
            device=device,
        )
        return self.write_file(f"{name}.py", source)

    def launch_study(self, program, space=None, **options):
        self.run_python(self.write_launcher(program, space, **options))
        return self.open_study(options.get("name", "s"))

    def run_study(self, program, space=None, **options):
        """Launch a study and wait until its state is ``done``."""
        return wait_for_completion(self.launch_study(program, space, **options))

    def run_reference_study(self, program, space=None, settings=None, **options):
        """Run a reference study on the local backend, which has no walltime and no preemption."""
        script = self.write_launcher(program, space, name="uninterrupted", settings=settings, **options)
        self.run_command("env", "HOPT_BACKEND=local", sys.executable, script)
        return wait_for_completion(self.open_study("uninterrupted"))

    def open_study(self, name="s"):
        return Study(self.path / "runs" / name)

    def unblock_trials(self):
        """Create the file that ``wait_for_file`` and the counter program poll for."""
        (self.path / "unblock").touch()


def wait_for_completion(study, expected_state="done"):
    assert study.wait(360) == expected_state, format_status(study.get_status())
    return study


def read_markers(study, trial_number=0):
    """Return the lines that trial ``trial_number`` wrote with ``append_marker``."""
    path = study.path / "trials" / str(trial_number) / "markers"
    return path.read_text().splitlines() if path.exists() else []


def read_values(study):
    """Return, for each trial, the tuples that it wrote with ``record_values``."""
    return [[ast.literal_eval(line) for line in read_markers(study, trial.number)] for trial in study.trials]


def wait_for_progress(study, trial_number=0, marker_count=3):
    """Wait until trial ``trial_number`` has appended ``marker_count`` more markers, and return its latest attempt."""
    initial_marker_count = len(read_markers(study, trial_number))
    wait_until(lambda: len(read_markers(study, trial_number)) >= initial_marker_count + marker_count)
    return study.trials[trial_number].attempts[-1]


def get_causes(trial):
    return [attempt.cause for attempt in trial.attempts]


def get_warnings(study):
    """Return the current warnings of ``study`` as one string."""
    return " ".join(study.get_status(0).warnings)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
