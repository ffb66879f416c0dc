"""Runs one attempt on one rank, from the fork to the process's exit."""

from __future__ import annotations

import atexit
import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from hopt.backends.interpreter import build_python_argv, get_interpreter_argv, is_wrapper_command
from hopt.integrations import install_framework_hooks
from hopt.protocol.attempt_spec import AttemptSpec, RankOutcome
from hopt.protocol.rank_info import RankInfo
from hopt.runner import preload
from hopt.runner.command import run_command
from hopt.runner.entry_point import handle_function_return, run_python_program
from hopt.runner.environment import configure_attempt_process
from hopt.runner.failure_classifier import classify_exception
from hopt.search.point_sequence import hash_to_int
from hopt.store.enums import AttemptEndCause
from hopt.store.settings import CommandProgram, StudySettings
from hopt.trial.attempt_state import get_attempt_state
from hopt.trial.checkpoint.checkpoint_io import load_final_outcome
from hopt.trial.checkpoint.rng_state import seed_global_rngs
from hopt.trial.context import AttemptContext
from hopt.trial.runner_client import RunnerClient
from hopt.util.files import BOOT_PATH, flush_open_files


def start_forked_attempt(
    settings: StudySettings, spec: AttemptSpec, rank_info: RankInfo, runner_port: int, should_exec: bool
) -> None:
    """Run the attempt in the runner's forked child: in a new interpreter if ``should_exec``, or else directly."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        configure_attempt_process(settings, spec, rank_info, runner_port)
    except OSError as error:
        RunnerClient(spec, runner_port).send_outcome(classify_exception(error, rank_info.world_size))
        return
    if not should_exec:
        _run_attempt(AttemptContext(settings))
    runtime, arguments = settings.runtime, [str(BOOT_PATH), "attempt"]
    argv = (
        build_python_argv(runtime, arguments) if is_wrapper_command(runtime) else [*get_interpreter_argv(), *arguments]
    )
    os.execv(argv[0], argv)


def main() -> None:
    """Run the attempt that the environment describes, in a new interpreter."""
    context = AttemptContext()
    preload.import_modules(context.settings.runtime.preload_modules, is_essential_only=True)
    _run_attempt(context)


def _run_attempt(context: AttemptContext) -> NoReturn:
    # A python_cmd such as torchrun starts several attempt processes for each of hopt's ranks.
    context.is_main_process = context.rank_info.world_size > 1 or context.rank_and_world_size[0] == 0
    faulthandler.enable(2)
    context.runner_client.install_signal_handlers()
    run_attempt_and_exit(context, lambda: _run_program(context))


def _run_program(context: AttemptContext) -> RankOutcome:
    settings = context.settings
    if isinstance(settings.program, CommandProgram):
        return run_command(context, settings.program)
    seed_global_rngs(hash_to_int(32, settings.search.seed, context.spec.trial_number, context.rank_and_world_size[0]))
    get_attempt_state()  # this installs the hooks in libraries, before the script uses them
    install_framework_hooks()
    return load_final_outcome(context) or run_python_program(context)


def run_attempt_and_exit(context: AttemptContext, get_outcome: Callable[[], RankOutcome]) -> NoReturn:
    """Call ``get_outcome``, send the runner an outcome for its return value or exception, and exit the process."""
    client = context.runner_client
    try:
        outcome = get_outcome()
    except BaseException as error:
        if os.getpid() != context.pid:
            raise  # this is a child process that the trial forked
        outcome = client.outcome or _handle_exception(context, error)
    is_result = outcome.cause == AttemptEndCause.RESULT
    if context.is_main_process or not is_result:
        client.send_outcome(outcome)
    _exit_process(exit_status=int(outcome.error is not None and not is_result), should_join_threads=is_result)


def _handle_exception(context: AttemptContext, error: BaseException) -> RankOutcome:
    client = context.runner_client
    if isinstance(error, SystemExit) and not error.code and context.is_function_started and client.is_handling_sigterm:
        return handle_function_return(context, None)  # sys.exit(0) is equivalent to a return
    if type(error).__name__ == "TrialPruned":  # raised by a function that was written for Optuna
        return RankOutcome(AttemptEndCause.STOP)
    traceback_text = "".join(traceback.format_exception(error))
    with suppress(OSError):
        sys.stderr.write(traceback_text)
    with suppress(OSError):
        path = context.trial_directory.get_traceback_path(context.spec.attempt_index, context.rank_info.rank)
        path.write_text(traceback_text, errors="replace")
    if client.stop_reason and (client.is_pausable or not client.is_handling_sigterm):
        return RankOutcome(client.stop_reason.end_cause)  # for example, the stop signal also killed a loader worker
    return classify_exception(error, context.rank_info.world_size)


def _exit_process(exit_status: int, should_join_threads: bool) -> NoReturn:
    """Run the shutdown steps that a trial can observe, and exit. Finalizing torch would take ten times as long."""
    handlers = [atexit._run_exitfuncs, sys.stdout.flush, sys.stderr.flush]
    for handler in [threading._shutdown, *handlers] if should_join_threads else handlers:  # type: ignore[attr-defined]
        with suppress(BaseException):
            handler()
    flush_open_files()
    os._exit(exit_status)
