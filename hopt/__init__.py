"""Hyperparameter search on Slurm that survives the walltime and preemption."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hopt.argparse_hopt import HyperOptArgumentParser
    from hopt.control.study import Study
    from hopt.errors import HoptError
    from hopt.hpc import SlurmCluster
    from hopt.hyperopt import HyperParamOptimizer
    from hopt.log import Experiment
    from hopt.trial.trial import Trial

__version__ = "0.1.0"
__all__ = ["Experiment", "HoptError", "HyperOptArgumentParser", "HyperParamOptimizer", "SlurmCluster", "Study", "Trial"]

# Workers and the command line import this package at startup, so each public name is imported lazily.
_MODULES_BY_NAME = {
    "Experiment": "log",
    "HoptError": "errors",
    "HyperOptArgumentParser": "argparse_hopt",
    "HyperParamOptimizer": "hyperopt",
    "SlurmCluster": "hpc",
    "Study": "control.study",
    "Trial": "trial.trial",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES_BY_NAME:
        return getattr(import_module(f"hopt.{_MODULES_BY_NAME[name]}"), name)
    if name in _MODULES_BY_NAME.values():
        return import_module(f"hopt.{name}")
    raise AttributeError(f"module 'hopt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
