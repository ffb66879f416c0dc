"""``HyperOptArgumentParser``: an argument parser whose arguments can be searched.

Pickles in stored studies refer to ``OptArg``, ``Tunables``, ``TTNamespace`` and ``_rebuilt`` in this module, and to
their attributes, by name.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from hopt.errors import SettingError
from hopt.launch.local_parallel import run_local_pool
from hopt.launch.optimize_call import OptimizeCall
from hopt.options.json_config import read_json_config
from hopt.options.search_options import SearchOptions
from hopt.runner import launch_values
from hopt.runner.entry_point import SecondArgument, TrainFunctionCall
from hopt.runner.launch_values import ParseResult, try_pickle_value
from hopt.search.point_sequence import PointSequence
from hopt.search.space import Choice, Dimension, Range, Space, validate_strategy
from hopt.store.settings import ScriptProgram
from hopt.trial.context import get_current_context

# The tunable names of all parsers in this process. They identify a tunable that a plain ArgumentParser parsed.
_tunable_names: set[str] = set()


@dataclass
class OptArg:
    """One argument's search dimension. ``opt_values`` is its options, or ``[low, high]`` for a range."""

    dest: str
    opt_values: Any
    tunable: bool = False
    is_range: bool = False
    log: bool = False
    integer: bool = False
    nb_samples: int | None = None

    def to_dimension(self, strategy: str) -> Dimension:
        if not self.is_range or len(self.opt_values) != 2:
            return Choice.from_options(self.dest, self.opt_values)
        low, high = self.opt_values
        return Range.from_bounds(self.dest, low, high, self.log, self.integer).to_dimension(strategy, self.nb_samples)


@dataclass
class Tunables:
    """A parser's strategy and dimensions. Its namespaces share this object, so changes after parsing take effect."""

    strategy: str = "grid_search"
    opt_args: dict[str, OptArg] = field(default_factory=dict)

    def __deepcopy__(self, memo: Any) -> Tunables:
        return self


class TTNamespace(argparse.Namespace):
    """Parsed arguments, with test-tube's search methods. ``vars()`` contains only the arguments."""

    __slots__ = ("_held", "_tunables", "hpc_exp_number", "test_tube_slurm_cmd_path")

    def __init__(self, **values: Any) -> None:
        self._tunables: Tunables | None = None
        self._held: frozenset[str] = frozenset()  # Names the arguments that the command line excludes from search.
        self.hpc_exp_number: int | None = None
        self.test_tube_slurm_cmd_path: str | None = None
        super().__init__(**values)

    def generate_trials(self, nb_trials: int | None = None) -> list[TTNamespace]:
        """Return one namespace for each of at most ``nb_trials`` trials. None returns the entire grid."""
        return list(self.trials(nb_trials))

    def trials(self, num: int | None = None) -> Iterator[TTNamespace]:
        """Like :meth:`generate_trials`, but return an iterator over at most ``num`` trials."""
        strategy, space = get_strategy_and_space(self)
        if strategy == "optuna":
            raise SettingError(
                "Optuna chooses each trial from earlier results, so the trials cannot be listed. Use "
                "optimize_parallel_cpu."
            )
        search = SearchOptions(nb_trials=num).build_settings(strategy, space)
        points = map(PointSequence(search).get_point, range(search.nb_trials))
        return (TTNamespace(**vars(self) | space.point_to_params(point)) for point in points)

    def optimize_parallel_cpu(
        self, train_function: Callable[..., Any], nb_trials: int | None = None, nb_workers: int = 4
    ) -> list[list[Any]]:
        """Run ``train_function(hparams)`` on this machine. Return ``[hparams, result]`` for each trial."""
        return self._run_pool(train_function, SecondArgument.NONE, nb_trials, nb_workers, should_raise=True)

    def optimize_parallel_gpu(
        self,
        train_function: Callable[..., Any],
        gpu_ids: Sequence[str],
        max_nb_trials: int | None = None,
        *,
        nb_trials: int | None = None,
        nb_workers: int | None = None,
    ) -> list[list[Any]]:
        """Run ``train_function(hparams, gpus)`` on each entry of ``gpu_ids``, such as ``["0", "1,2"]``.

        Return ``[hparams, result]`` for each trial. The result is None if the trial raised.
        """
        return self._run_pool(train_function, SecondArgument.GPU_IDS, max_nb_trials or nb_trials, nb_workers, gpu_ids)

    def optimize_trials_parallel_gpu(
        self,
        train_function: Callable[..., Any],
        nb_trials: int | None,
        trials: Sequence[Any],
        gpu_ids: Sequence[str],
        nb_workers: int = 4,
    ) -> list[list[Any]]:
        """Like :meth:`optimize_parallel_gpu`, for all of ``trials``. As in test-tube, ``nb_trials`` is ignored."""
        trials = list(trials)
        space = Space([Choice.from_options(launch_values.EXPLICIT_TRIALS_PARAMETER, list(map(vars, trials)))])
        train_call = TrainFunctionCall(train_function, self, SecondArgument.GPU_IDS)
        call = OptimizeCall(train_call, "grid_search", space, has_explicit_trials=True)
        results = run_local_pool(call, None, nb_workers, gpu_ids)
        return [[trials[result.trial_number], result.return_value] for result in results]

    def optimize_parallel(
        self, train_function: Callable[..., Any], nb_trials: int | None = None, nb_parallel: int = 4
    ) -> None:
        """Run ``train_function(hparams, worker_index)`` on this machine."""
        self._run_pool(train_function, SecondArgument.WORKER_INDEX, nb_trials, nb_parallel)

    def _run_pool(
        self,
        function: Callable[..., Any],
        second_argument: SecondArgument,
        nb_trials: int | None,
        nb_workers: int | None,
        gpu_ids: Sequence[str] | None = None,
        should_raise: bool = False,
    ) -> list[list[Any]]:
        call = OptimizeCall(TrainFunctionCall(function, self, second_argument), *get_strategy_and_space(self))
        results = run_local_pool(call, nb_trials, nb_workers, gpu_ids, should_raise)
        return [[TTNamespace(**vars(self) | result.params), result.return_value] for result in results]

    def __copy__(self) -> TTNamespace:
        return _rebuilt(vars(self), self._get_slot_values())

    def __deepcopy__(self, memo: Any) -> TTNamespace:
        return _rebuilt(copy.deepcopy(vars(self), memo), self._get_slot_values())

    def __reduce__(self) -> tuple[Any, ...]:
        """As in test-tube, a callable that cannot be pickled is omitted."""
        values = {name: value for name, value in vars(self).items() if not callable(value) or try_pickle_value(value)}
        return _rebuilt, (
            values,
            self._get_slot_values() | ({} if try_pickle_value(self._tunables) else {"_tunables": None}),
        )

    def _get_slot_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in TTNamespace.__slots__}

    def __str__(self) -> str:
        return "\n".join(["Hyperparameters:", *(f"{name:20}: {value}" for name, value in vars(self).items())])


def _rebuilt(values: dict[str, Any], slot_values: dict[str, Any]) -> TTNamespace:
    return TTNamespace(**values | slot_values)


def is_parsed_by_hopt(hparams: Any) -> bool:
    return isinstance(hparams, TTNamespace) and hparams._tunables is not None


def get_strategy_and_space(hparams: Any) -> tuple[str, Space]:
    """Return the strategy and the space of ``hparams``. A plain namespace, or None, is a single trial."""
    if is_parsed_by_hopt(hparams):
        strategy, opt_args = hparams._tunables.strategy, hparams._tunables.opt_args.values()
        searched_args = {arg.dest: arg for arg in opt_args if arg.tunable and arg.dest not in hparams._held}
        return validate_strategy(strategy), Space([arg.to_dimension(strategy) for arg in searched_args.values()])
    if isinstance(hparams, argparse.ArgumentParser) or not (hparams is None or hasattr(hparams, "__dict__")):
        raise SettingError(
            f"hyperparam_optimizer must be what parser.parse_args() returns, not a {type(hparams).__name__}."
        )
    is_plain_namespace = hparams is not None and not isinstance(hparams, TTNamespace)
    if is_plain_namespace and (ignored_names := _tunable_names & vars(hparams).keys()):
        raise SettingError(
            f"{', '.join(sorted(ignored_names))} would not be searched, because a plain ArgumentParser parsed the "
            "arguments. Use hopt's parser as the outermost one: HyperOptArgumentParser(parents=[parser], "
            "add_help=False)."
        )
    return "grid_search", Space([])


class HyperOptArgumentParser(argparse.ArgumentParser):
    """``strategy`` is ``grid_search``, ``random_search`` or ``optuna``.

    The default is the first parent parser's strategy, or else ``grid_search``.
    """

    SLURM_CMD_PATH = "test_tube_slurm_cmd_path"
    SLURM_EXP_CMD = "hpc_exp_number"
    # During parsing, the outermost parser collects the tunables of its subparsers.
    _active_parser: HyperOptArgumentParser | None = None

    def __init__(self, strategy: str | None = None, **kwargs: Any) -> None:
        parents = [parent for parent in kwargs.get("parents", ()) if isinstance(parent, HyperOptArgumentParser)]
        default_strategy = parents[0].strategy if parents else "grid_search"
        self._tunables = Tunables(validate_strategy(default_strategy if strategy is None else strategy))
        self._explicit_names: set[str] = set()
        self.parsed_args: dict[str, Any] | None = None
        super().__init__(**kwargs)
        for action in self._actions:  # inherited actions keep their OptArg, also through a plain parent parser
            self._register_opt_arg(action)

    @property
    def strategy(self) -> str:
        return self._tunables.strategy

    @strategy.setter
    def strategy(self, strategy: str) -> None:
        self._tunables.strategy = validate_strategy(strategy)

    @property
    def opt_args(self) -> dict[str, OptArg]:
        """The search dimension of each ``opt_list`` and ``opt_range``, by option string."""
        return self._tunables.opt_args

    def opt_list(self, *args: Any, options: Any = None, tunable: bool = False, **kwargs: Any) -> argparse.Action:
        """Add an argument that is searched over ``options``, if ``tunable``."""
        action = kwargs.pop("_group", self).add_argument(*args, **kwargs)
        if isinstance(options, list | tuple):
            options = [_convert_value(action, option) for option in options]
        return self._attach_opt_arg(action, OptArg(action.dest, options, tunable))

    def opt_range(
        self,
        *args: Any,
        low: float | None = None,
        high: float | None = None,
        nb_samples: int | None = None,
        log_base: float | None = None,
        tunable: bool = False,
        **kwargs: Any,
    ) -> argparse.Action:
        """Add an argument that is searched from ``low`` to ``high``, inclusive, if ``tunable``.

        A grid has ``nb_samples`` (default 10) evenly spaced points. Other strategies sample the entire range, unless
        ``nb_samples`` is given. Any ``log_base`` makes the scale logarithmic.
        """
        action = kwargs.pop("_group", self).add_argument(*args, **{"type": float, **kwargs})
        opt_arg = OptArg(action.dest, [low, high], tunable, True, log_base is not None, action.type is int, nb_samples)
        return self._attach_opt_arg(action, opt_arg)

    def json_config(self, *args: Any, **kwargs: Any) -> argparse.Action:
        """Add an argument that is the path of a JSON file. The file's values override or extend the arguments."""
        action = kwargs.pop("_group", self).add_argument(*args, **kwargs)
        action.hopt_json = True
        return action

    def add_argument_group(self, *args: Any, **kwargs: Any) -> Any:
        return self._add_search_methods(super().add_argument_group(*args, **kwargs))

    def add_mutually_exclusive_group(self, **kwargs: Any) -> Any:
        return self._add_search_methods(super().add_mutually_exclusive_group(**kwargs))

    def _add_search_methods(self, group: Any) -> Any:
        for name in ("opt_list", "opt_range", "json_config"):
            setattr(group, name, partial(getattr(self, name), _group=group))
        return group

    def _attach_opt_arg(self, action: Any, opt_arg: OptArg) -> argparse.Action:
        if opt_arg.tunable:
            opt_arg.to_dimension(self.strategy)  # an invalid dimension raises on the line that declares it
            _tunable_names.add(opt_arg.dest)
        action.hopt_search = opt_arg
        self._register_opt_arg(action)
        return action

    def _register_opt_arg(self, action: argparse.Action) -> None:
        if opt_arg := getattr(action, "hopt_search", None):
            self.opt_args.update(dict.fromkeys(action.option_strings or [action.dest], opt_arg))

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        if action.option_strings or arg_strings:
            (HyperOptArgumentParser._active_parser or self)._explicit_names.add(action.dest)
        return super()._get_values(action, arg_strings)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Return a ``TTNamespace``. In a trial it has the launcher's values, overridden by the trial's parameters."""
        return super().parse_args(args, namespace)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        if outer_parser := HyperOptArgumentParser._active_parser:
            outer_parser.opt_args.update(self.opt_args)
            return super().parse_known_args(args, namespace)
        result = launch_values.record_or_replay_parse(
            [action.dest for action in self._actions],
            partial(self._parse_arguments, args, namespace),
            should_always_parse=bool(self._subparsers),  # only parsing registers the subcommand's tunables
        )
        hparams = _rebuilt(result.values, {"_tunables": self._tunables, "_held": frozenset(result.explicit_names)})
        if (context := get_current_context()) and isinstance(context.settings.program, ScriptProgram):
            dimensions = [arg.to_dimension(self.strategy) for arg in self.opt_args.values() if arg.tunable]
            launch_values.apply_trial_params(context, hparams, dimensions)
        if namespace is not None:
            vars(namespace).update(vars(hparams))
        self.parsed_args = vars(hparams)
        return hparams, list(result.unknown_arguments)

    def _parse_arguments(self, args: Any, namespace: Any) -> ParseResult:
        self._explicit_names, HyperOptArgumentParser._active_parser = set(), self
        try:
            parsed_namespace, unknown_arguments = super().parse_known_args(args, namespace)
        finally:
            HyperOptArgumentParser._active_parser = None
        values = dict(vars(parsed_namespace))
        for json_action in self._actions:
            if hasattr(json_action, "hopt_json") and values.get(json_action.dest):
                config = read_json_config(values[json_action.dest])
                actions = [action for action in self._actions if action.dest in config]
                values |= config | {action.dest: _convert_value(action, config[action.dest]) for action in actions}
        return ParseResult(values, sorted(self._explicit_names), unknown_arguments)


def _convert_value(action: argparse.Action, value: Any) -> Any:
    """Apply ``action.type`` to ``value`` if it is a string, as argparse does for a default."""
    if not (isinstance(value, str) and callable(action.type)) or action.type is bool or action.nargs is not None:
        return value
    try:
        return action.type(value)
    except (TypeError, ValueError, argparse.ArgumentTypeError) as error:
        raise SettingError(f"The value {value!r} of {action.dest!r} is invalid for its type: {error}") from None
