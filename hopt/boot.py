"""Starts one of a job's processes: ``python boot.py ROLE ARGUMENTS``.

When run by its path, this file imports the hopt package that contains it. A runner therefore uses its worker's
protocol even if its environment or container has another hopt version or none, and no user file shadows a standard
module.
"""

import os
import sys

# Queued job scripts contain this file's path and these keys, so only the values may change.
ROLES = {
    "worker": "hopt.worker.worker",
    "advisor": "hopt.worker.optuna_process",
    "sentinel": "hopt.worker.recovery_job",
    "probe": "hopt.worker.diagnostic_job",
    "runner": "hopt.runner.runner",
    "attempt": "hopt.runner.attempt",
}


def main() -> None:
    package_directory = os.path.dirname(os.path.realpath(__file__))
    if os.path.realpath(sys.path[0]) == package_directory or "hopt" in sys.modules:
        del sys.path[0]
    import importlib.util

    if "hopt" not in sys.modules:
        spec = importlib.util.spec_from_file_location("hopt", os.path.join(package_directory, "__init__.py"))
        assert spec and spec.loader
        sys.modules["hopt"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["hopt"])
    sys.exit(importlib.import_module(ROLES[sys.argv[1]]).main(*sys.argv[2:]))


if __name__ == "__main__":
    main()
