"""``SlurmCluster``: test-tube's interface for describing a trial's resources and launching a search."""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from hopt.argparse_hopt import HyperOptArgumentParser, get_strategy_and_space, is_parsed_by_hopt
from hopt.control.study import Study
from hopt.errors import SettingError, UnknownSettingError
from hopt.launch.optimize_call import OptimizeCall
from hopt.launch.program_inspection import get_default_job_name
from hopt.launch.script_reentry import handle_optimize_call
from hopt.launch.study_spec import DEFAULT_LOG_PATH, ProgramResolver, StudySpec
from hopt.options.cluster_options import OPTION_DEFINITIONS, ClusterOptions
from hopt.options.cluster_settings import build_cluster_settings
from hopt.options.option_merging import (
    OptionValues,
    get_environment_overrides,
    merge_options,
    normalize_options,
    parse_cluster_block,
)
from hopt.options.search_options import SearchOptions
from hopt.options.site_profile import load_site_profile
from hopt.runner.entry_point import TrainFunctionCall
from hopt.store.resources import normalize_option_name, parse_time_limit_s
from hopt.store.settings import StudySettings
from hopt.trial.checkpoint_callbacks import CheckpointCallbacks
from hopt.trial.context import get_current_context
from hopt.util.validation import format_suggestion, parse_bool, parse_mapping, parse_string_list

__all__ = ["AbstractCluster", "HyperOptArgumentParser", "SlurmCluster"]

# An option that has a test-tube name is stored under that name, which pickled clusters contain.
_ATTRIBUTE_NAMES = {name: option.test_tube_alias or name for name, option in OPTION_DEFINITIONS.items()}
_SEPARATELY_PICKLED_ATTRIBUTES = {"hyperparam_optimizer", "checkpoint_save_function", "checkpoint_load_function"}


def _get_public_names(attribute_names: Iterable[str]) -> frozenset[str]:
    return frozenset(name for name in (*attribute_names, *OPTION_DEFINITIONS) if not name.startswith("_"))


class AbstractCluster(CheckpointCallbacks):
    """Every cluster option is an attribute. docs/reference/cluster-options.rst describes the options."""

    def __init__(
        self,
        hyperparam_optimizer: Any = None,
        log_path: str | os.PathLike[str] | None = None,
        python_cmd: str | None = None,
        enable_log_err: bool = True,
        enable_log_out: bool = True,
        test_tube_exp_name: str | None = None,
    ) -> None:
        context = get_current_context()
        self._site_profile = {} if context else load_site_profile()  # a node may not mount the home directory
        for name, value in self._get_initial_options().items():
            setattr(self, name, value)
        self.hyperparam_optimizer, self.log_path = hyperparam_optimizer, log_path
        self.test_tube_exp_name = test_tube_exp_name
        self.slurm_commands: list[tuple[str, Any, str]] = []
        self.script_name = self._default_script_name = os.path.realpath(sys.argv[0])
        self.rerun_script: bool | None = None
        self.checkpoint_save_function = self.checkpoint_load_function = None
        # The optimize call sets the following attributes.
        self.job_name: str | None = None
        self.job_display_name: str | None = None
        self.on_gpu, self.enable_auto_resubmit = False, True
        # Trials read the following attributes.
        self.is_from_slurm_object = context is not None
        self.hpc_exp_number = context.exp_number if context else None
        self.slurm_files_log_path = str(context.study_directory.path) if context else None
        self.out_log_path = self.err_log_path = str(context.trial_directory.path) if context else None
        # From here on, __setattr__ validates and records attribute names.
        self._assigned: set[str] = set()
        self._settings = _get_public_names(vars(self))
        if python_cmd:
            self.python_cmd = python_cmd
        for name, value in (("enable_log_err", enable_log_err), ("enable_log_out", enable_log_out)):
            if value is not True:  # the default must not override the site profile
                setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if _ATTRIBUTE_NAMES.get(name, name) != name:
            return getattr(self, _ATTRIBUTE_NAMES[name])
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        name = _ATTRIBUTE_NAMES.get(name, name)
        if valid_names := vars(self).get("_settings"):
            is_unknown = name not in valid_names and not name.startswith("_") and not hasattr(type(self), name)
            # A subclass can add attributes, unless a name is probably a typo.
            if is_unknown and (
                type(self).__module__ == __name__ or difflib.get_close_matches(name, valid_names, cutoff=0.9)
            ):
                raise UnknownSettingError(
                    f"SlurmCluster has no setting {name!r}. {format_suggestion(name, valid_names)}"
                )
            self._assigned.add(name)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A cluster in a stored study can lack options that were declared later, and have format 1's private names."""
        attributes = {_ATTRIBUTE_NAMES[name]: value for name, value in vars(ClusterOptions()).items()} | state
        if site := attributes.pop("_site", None):
            attributes["_site_profile"] = parse_cluster_block(
                site | {"options": dict(site["options"])}, "the site profile"
            )
            attributes["_default_script_name"] = attributes.pop("_own_script")
        vars(self).update(attributes, _settings=_get_public_names(state["_settings"]))

    def add_slurm_cmd(self, cmd: str, value: Any = True, comment: str = "") -> None:
        """Add ``#SBATCH --cmd=value``, overriding hopt's directive for ``cmd``.

        A ``value`` of True writes a flag, and None omits the option.
        """
        self.slurm_commands.append((cmd, value, comment))

    def add_command(self, cmd: str) -> None:
        """Add the shell code ``cmd``, which each job runs before its trials."""
        self.commands.append(cmd)

    def load_modules(self, modules: Sequence[str] | str) -> None:
        """Set the environment ``modules`` that each job loads. A module that fails to load ends the job."""
        self.modules = parse_string_list("modules", modules)

    def notify_job_status(self, email: str | None, on_done: bool = True, on_fail: bool = True) -> None:
        """Mail ``email`` when the study ends (``on_done``), and on its first failed trial or a stall (``on_fail``)."""
        self.email, self.on_done, self.on_fail = email, on_done, on_fail

    def _get_initial_options(self) -> OptionValues:
        """Return the defaults, overridden by the site profile's non-cumulative options."""
        site_values = {
            name: list(value) if isinstance(value, list) else value
            for name, value in self._site_profile.items()
            if not OPTION_DEFINITIONS[name].is_cumulative
        }
        return vars(ClusterOptions()) | site_values

    def _merge_options(self) -> ClusterOptions:
        # List options are always included, because they can be modified in place.
        option_values = {}
        for name, initial_value in self._get_initial_options().items():
            value = getattr(self, _ATTRIBUTE_NAMES[name])  # a subclass's method, such as setup, can shadow `name`
            if value is not initial_value or _ATTRIBUTE_NAMES[name] in self._assigned:
                option_values[name] = value
        added_options = {normalize_option_name(command[0]): command[1] for command in self.slurm_commands}
        option_values["options"] = parse_mapping("options", self.options) | added_options
        if not self.on_gpu:
            option_values["gpus"] = 0
        return merge_options(
            self._site_profile, normalize_options(option_values, "SlurmCluster"), get_environment_overrides()
        )

    def _get_sbatch_comments(self) -> dict[str, str]:
        return {normalize_option_name(name): str(comment) for name, _, comment in self.slurm_commands if comment}


class SlurmCluster(AbstractCluster):
    """Runs a search as Slurm jobs, or with ``backend = "local"`` on this machine."""

    RUN_CMD = "sbatch"

    def optimize_parallel_cluster_gpu(
        self,
        train_function: Callable[..., Any],
        nb_trials: int | None = None,
        job_name: str | None = None,
        enable_auto_resubmit: bool = True,
        job_display_name: str | None = None,
        **search: Any,
    ) -> Study:
        """Submit a search of ``train_function(hparams, trial)``, and return its study without waiting.

        The local backend returns when the study ends, and ``dry_run=True`` returns None.
        docs/reference/search-options.rst describes the keywords: ``nb_workers``, ``direction``, ``seed``,
        ``budget_hours``, ``early_stopping``, ``trial_length``, ``starting_points``, ``learn_from``, ``sampler``,
        ``pruner`` and ``dry_run``.
        """
        self.on_gpu, self.enable_auto_resubmit = True, enable_auto_resubmit
        return self._run_search(train_function, job_name, job_display_name, {"nb_trials": nb_trials, **search})

    def optimize_parallel_cluster_cpu(
        self,
        train_function: Callable[..., Any],
        nb_trials: int | None = None,
        job_name: str | None = None,
        enable_auto_resubmit: bool = True,
        job_display_name: str | None = None,
        **search: Any,
    ) -> Study:
        """Like :meth:`optimize_parallel_cluster_gpu`, but request no GPUs."""
        self.on_gpu, self.enable_auto_resubmit = False, enable_auto_resubmit
        return self._run_search(train_function, job_name, job_display_name, {"nb_trials": nb_trials, **search})

    def describe(self) -> StudySettings:
        """Validate the cluster's options, and return them in the form that a study stores."""
        options, comments = self._merge_options(), self._get_sbatch_comments()
        settings = build_cluster_settings(options, str(self.job_name), self.job_display_name, comments)
        return replace(settings, should_auto_resubmit=parse_bool("enable_auto_resubmit", self.enable_auto_resubmit))

    def slurm_time_to_seconds(self, job_time: str | int) -> float:
        """Parse the time limit ``job_time`` as Slurm does."""
        return parse_time_limit_s(job_time)

    def sig_handler(self, signum: int, frame: Any) -> None:
        """Forward the signal ``signum`` to hopt's handler, for scripts that install test-tube's handlers themselves."""
        if context := get_current_context():
            context.runner_client.handle_signal(signum, frame)

    term_handler = sig_handler

    def _run_search(
        self,
        function: Callable[..., Any],
        job_name: str | None,
        display_name: str | None,
        search_options: dict[str, Any],
    ) -> Any:
        self.job_name = name = str(job_name or self.job_name or get_default_job_name())
        self.job_display_name = display_name or name
        call, log_path = self._build_optimize_call(function), self.log_path or DEFAULT_LOG_PATH

        def build_spec(resolve_program: ProgramResolver) -> StudySpec:
            if hasattr(self, "schedule_experiment") or self.RUN_CMD != "sbatch":
                raise SettingError(
                    "schedule_experiment and RUN_CMD are never used, because trials do not have separate jobs. Use "
                    "add_slurm_cmd."
                )
            return StudySpec(
                name=name,
                log_path=log_path,
                cluster=self._merge_options(),
                search=SearchOptions.from_keywords(enable_auto_resubmit=self.enable_auto_resubmit, **search_options),
                strategy=call.strategy,
                space=call.space,
                resolve_program=resolve_program,
                display_name=self.job_display_name,
                sbatch_comments=self._get_sbatch_comments(),
            )

        return handle_optimize_call(call, name, log_path, build_spec)

    def _build_optimize_call(self, function: Callable[..., Any]) -> OptimizeCall:
        hparams = self.hyperparam_optimizer
        callbacks = {
            "set_checkpoint_save_function": self.checkpoint_save_function,
            "set_checkpoint_load_function": self.checkpoint_load_function,
        }
        attribute_names = self._settings - _SEPARATELY_PICKLED_ATTRIBUTES
        return OptimizeCall(
            TrainFunctionCall(function, hparams, cluster=self),
            *get_strategy_and_space(hparams),
            is_parsed_by_hopt=is_parsed_by_hopt(hparams),
            script_name=None if self.script_name == self._default_script_name else os.fspath(self.script_name),
            rerun_script=self.rerun_script,
            cluster_attributes={name: getattr(self, _ATTRIBUTE_NAMES.get(name, name)) for name in attribute_names},
            checkpoint_callbacks={setter: callback for setter, callback in callbacks.items() if callback},
        )
