"""Calls the training function, after rerunning the user's script or after importing or unpickling the function."""

from __future__ import annotations

import importlib
import inspect
import os
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

from hopt.errors import HoptError, SettingError
from hopt.protocol.attempt_spec import RankOutcome
from hopt.runner.launch_values import load_pickled_call, try_pickle_value
from hopt.store.enums import AttemptEndCause, StopReason, StringEnum
from hopt.store.settings import FunctionProgram, OptimizeCallProgram, ScriptProgram
from hopt.trial.attempt_state import AttemptState, get_attempt_state
from hopt.trial.checkpoint.submitit_protocol import CheckpointableCall, is_checkpointable
from hopt.trial.context import AttemptContext, get_trial_params
from hopt.trial.objective_values import build_result_outcome, describe_expected_values, parse_objective_values
from hopt.trial.trial import Trial
from hopt.util.files import BOOT_PATH, is_inside, write_file_atomically
from hopt.util.interpolation import escape_interpolations

_SIGTERM_REASONS = (StopReason.SIGNAL, StopReason.PREEMPTION, StopReason.CANCEL)


class SecondArgument(StringEnum):
    """The kind of argument that a training function receives after ``hparams``. launch.pkl stores the values."""

    TRIAL = "trial"
    # The remaining members are for test-tube's local pools.
    GPU_IDS = "gpu_ids"
    WORKER_INDEX = "seat"
    NONE = "nothing"


@dataclass
class TrainFunctionCall:
    """A training function and its arguments."""

    function: Callable[..., Any]
    hparams: Any
    second_argument: SecondArgument = SecondArgument.TRIAL
    cluster: Any = None


def run_python_program(context: AttemptContext) -> RankOutcome:
    program = context.settings.program
    _redirect_imports_to_snapshot(context)
    if isinstance(program, ScriptProgram):
        _run_script(context, program)
    call = _import_call(context, program) if isinstance(program, FunctionProgram) else _unpickle_call(context)
    return call_train_function(context, call)


def _redirect_imports_to_snapshot(context: AttemptContext) -> None:
    """Make every import from the project use the code snapshot, also through entries added to sys.path later."""
    snapshot = context.open_code_snapshot()

    def create_snapshot_finder(entry: str) -> Any:
        snapshot_path = snapshot.map_path(entry or ".")
        if snapshot_path == (entry or ".") or is_inside(entry, str(BOOT_PATH.parent)):
            raise ImportError
        return sys.path_hooks[-1](snapshot_path)

    sys.path[:] = dict.fromkeys(map(snapshot.map_path, [*context.settings.runtime.import_path, *sys.path]))
    sys.path_hooks.insert(0, create_snapshot_finder)
    if "PYTHONPATH" in os.environ:
        os.environ["PYTHONPATH"] = os.pathsep.join(map(snapshot.map_path, os.environ["PYTHONPATH"].split(os.pathsep)))


def _run_script(context: AttemptContext, program: ScriptProgram) -> NoReturn:
    """Run the launcher's script. Its optimize call runs the trial and exits the process."""
    script, *arguments = program.argv
    if script == "-m":
        sys.argv[:] = arguments
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = [context.open_code_snapshot().map_path(script), *arguments]
        runpy.run_path(sys.argv[0], run_name="__main__")
    raise HoptError(
        "The script ended without reaching the optimize call that launched this study. Make that call in every run, "
        "or set cluster.rerun_script = False to serialize the function instead."
    )


def _unpickle_call(context: AttemptContext) -> TrainFunctionCall:
    function, hparams, second_argument, cluster_attributes, callbacks = load_pickled_call(context)
    for method_name, (callback, kwargs) in callbacks.items():
        getattr(Trial.current(), method_name)(callback, kwargs)
    cluster = SimpleNamespace(**cluster_attributes, hyperparam_optimizer=hparams)
    return TrainFunctionCall(function, hparams, SecondArgument(second_argument), cluster)


def _import_call(context: AttemptContext, program: FunctionProgram) -> TrainFunctionCall:
    from omegaconf import OmegaConf

    module_name, _, qualified_name = program.function_name.partition(":")
    function: Any = importlib.import_module(module_name)
    for attribute_name in qualified_name.split("."):
        function = getattr(function, attribute_name)
    config = OmegaConf.create()
    for key, value in get_trial_params(context.settings, context.spec).items():
        OmegaConf.update(config, key, escape_interpolations(value), merge=False)
    return TrainFunctionCall(function, config)


def get_function_name(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__qualname__)


def count_arguments(function: Callable[..., Any], second_argument: SecondArgument = SecondArgument.TRIAL) -> int:
    """Return the number of arguments to pass to ``function``. test-tube passes 1, 2 or 3, depending on its version."""
    if not callable(function):
        raise SettingError(
            f"train_function must be the function itself, not {function!r:.80}. Pass it without calling it."
        )
    try:
        signature = inspect.signature(function)
    except ValueError:
        return 1
    for argument_count in (1, 2, 3, 0) if second_argument == SecondArgument.NONE else (2, 1, 3, 0):
        with suppress(TypeError):
            signature.bind(*[None] * argument_count)
            return argument_count
    raise SettingError(
        f"{get_function_name(function)}{signature} cannot be called as f(hparams, trial). Bind its other parameters "
        "with functools.partial."
    )


def call_train_function(context: AttemptContext, call: TrainFunctionCall) -> RankOutcome:
    context.mark_function_started()
    trial, state = Trial.current(), get_attempt_state()
    assert trial and state
    trial._cluster = call.cluster
    if isinstance(context.settings.program, OptimizeCallProgram) and call.hparams is not None:
        state.hparams = vars(call.hparams)
    pool_arguments = {
        SecondArgument.GPU_IDS: os.environ.get("CUDA_VISIBLE_DEVICES"),
        SecondArgument.WORKER_INDEX: context.rank_info.worker_index,
    }
    arguments: tuple[Any, ...] = (call.hparams, pool_arguments.get(call.second_argument, trial), {})
    bound_function = partial(call.function, *arguments[: count_arguments(call.function, call.second_argument)])
    if is_checkpointable(bound_function.func):
        bound_function = _prepare_checkpointable(state, bound_function)
    return_value = _call_in_debugger(bound_function) if context.should_debug else bound_function()
    return handle_function_return(context, return_value)


def _prepare_checkpointable(state: AttemptState, initial_call: partial[Any]) -> partial[Any]:
    """Return the call that this attempt must run, with its checkpoint method called at the safe points."""
    checkpointable = CheckpointableCall(initial_call, state.checkpointer, state.context.runner_client)
    if checkpointable.checkpoint_method:
        state.install_save_hook()
    return checkpointable.call


def _call_in_debugger(function: Callable[[], Any]) -> Any:
    import pdb

    try:
        return pdb.runcall(function)
    except Exception:
        pdb.post_mortem()
        raise


def handle_function_return(context: AttemptContext, return_value: Any) -> RankOutcome:
    """Store the return value and the final checkpoint of a training function that has ended, and return its outcome."""
    state, client, program = get_attempt_state(), context.runner_client, context.settings.program
    assert state
    if client.outcome:
        return client.outcome
    if client.stop_reason and client.stop_reason in _SIGTERM_REASONS and not client.is_handling_sigterm:
        return RankOutcome(client.stop_reason.end_cause)  # the trial's SIGTERM handler may have ended training early
    if state.loops:
        state.loops.validate_replay_finished()
    should_store = isinstance(program, OptimizeCallProgram) and program.should_store_return_value
    outcome = _evaluate_return_value(state, return_value, should_warn=not should_store)
    if should_store:
        _store_return_value(context, return_value)
    client.is_pausable = True  # a signal must not discard the result during the final checkpoint
    state.save_final_checkpoint(outcome)
    return outcome


def _evaluate_return_value(state: AttemptState, return_value: Any, should_warn: bool) -> RankOutcome:
    context, search = state.context, state.context.settings.search
    if context.rank_and_world_size[0] != 0:
        return RankOutcome(AttemptEndCause.RESULT)
    values = parse_objective_values(return_value, len(search.directions))
    description = "nothing" if return_value is None else f"a {type(return_value).__name__}"
    if values is None and return_value is not None and should_warn:
        context.runner_client.send_warning(
            "returned",
            f"The training function returned {description}, which is not {describe_expected_values(search)} and is "
            "ignored.",
        )
    return build_result_outcome(values or state.reporter.get_last_values(), search, description)


def _store_return_value(context: AttemptContext, return_value: Any) -> None:
    import cloudpickle

    # The launcher defines the script's classes too, so pickling by reference preserves class identity there.
    pickled_value = try_pickle_value(return_value) if isinstance(context.settings.program, ScriptProgram) else None
    write_file_atomically(context.trial_directory.return_value_path, pickled_value or cloudpickle.dumps(return_value))
