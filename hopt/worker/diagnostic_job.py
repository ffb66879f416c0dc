"""The ``hopt doctor`` job: tests a worker's requirements on a compute node, and writes the results to probe.json."""

from __future__ import annotations

import json
import os
import subprocess
from typing import Any

from hopt.backends import create_backend
from hopt.backends.base import Backend
from hopt.backends.interpreter import build_python_argv, wrap_in_container
from hopt.backends.slurm.commands import run_command
from hopt.errors import SchedulerError
from hopt.store.store import Store
from hopt.util.files import write_file_atomically

_IMPORT_TEST_SCRIPT = """
import importlib, json
results = {}
for name in ("hopt", "torch"):
    try:
        results[name] = importlib.import_module(name).__version__
    except Exception as error:
        results[name + "_error"] = str(error)
if "torch" in results:
    results["gpus"] = importlib.import_module("torch").cuda.device_count()
print("hopt-probe", json.dumps(results))
"""


def main(study_path: str) -> int:
    store = Store(study_path)
    backend = create_backend(store)
    allocation = backend.get_allocation()
    results: dict[str, Any] = {"nodes": allocation.nodes}
    try:
        store.add_warning("probe", "A test event, written on a compute node.")
    except OSError as error:
        results["link_error"] = str(error)
    for argv in (
        ("scontrol", "-o", "show", "job", allocation.job_id),
        ("sbatch", "--test-only", str(store.job_script_path)),
    ):
        try:
            results[argv[0]] = run_command(*argv)
        except SchedulerError as error:
            results[f"{argv[0]}_error"] = str(error)
    write_file_atomically(store.path / "probe.json", json.dumps(results | _test_imports(store, backend)))
    return 0


def _test_imports(store: Store, backend: Backend) -> dict[str, Any]:
    """Import hopt and torch in a job step that is started like a runner."""
    argv = build_python_argv(store.settings.runtime, ["-c", _IMPORT_TEST_SCRIPT])
    if store.settings.runtime.container:
        argv = wrap_in_container(store.path, store.settings, argv)
    ((step_argv, env),) = backend.build_runner_commands(argv, 0)
    output = subprocess.run(
        step_argv, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    ).stdout
    result_lines = [line.partition("hopt-probe ")[2] for line in output.splitlines() if "hopt-probe {" in line]
    return json.loads(result_lines[0]) if result_lines else {"step_error": output.strip()[-500:]}
