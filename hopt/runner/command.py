"""Runs a command as a trial: parses metrics from the streamed output, and forwards stop requests as signals."""

from __future__ import annotations

import os
import select
import signal
import subprocess
from collections import deque
from contextlib import suppress

from hopt.backends.interpreter import is_pyxis_image, wrap_in_container
from hopt.protocol.attempt_spec import RankOutcome
from hopt.runner.failure_classifier import classify_command_failure, classify_exit_status
from hopt.runner.metric_parser import MetricParser
from hopt.runner.placeholders import format_value, get_placeholder_values, substitute_placeholders
from hopt.store.enums import AttemptEndCause, StopReason
from hopt.store.settings import CommandProgram
from hopt.trial.context import AttemptContext, get_trial_params
from hopt.trial.objective_values import build_result_outcome
from hopt.trial.reporter import Reporter
from hopt.util.host_resources import read_oom_kill_count

_MAX_LINE_BYTES = 1 << 16
_POLL_INTERVAL_S = 0.05
# Slurm sends no signal for these stop reasons, so an unsignaled command has exited for another reason.
_UNSIGNALLED_REASONS = (StopReason.WALLTIME, StopReason.SCALE, StopReason.BUDGET)


def run_command(context: AttemptContext, program: CommandProgram) -> RankOutcome:
    client = context.runner_client
    stop_signal = signal.Signals[program.stop_signal] if program.stop_signal else None
    if stop_signal and signal.getsignal(stop_signal) == signal.SIG_IGN:
        signal.signal(stop_signal, signal.SIG_DFL)  # a shell cannot trap a signal that was ignored when it started
    client.is_pausable = True
    initial_oom_kill_count, output_handler = read_oom_kill_count(), _OutputHandler(context)
    try:
        argv, env = _build_argv(context, program), _build_environment(context, program)
        process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env)
    except OSError as error:
        message = f"The command {error.filename!r} cannot be run: {error.strerror}."
        return RankOutcome(AttemptEndCause.EXCEPTION, error=message)
    assert process.stdout
    is_signaled = False
    while True:
        if client.stop_reason and not is_signaled:
            is_signaled = _forward_stop_request(client.stop_reason, stop_signal, process)
        if select.select([process.stdout], [], [], _POLL_INTERVAL_S)[0]:
            if not (data := os.read(process.stdout.fileno(), 1 << 16)):
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_INTERVAL_S)
                    break
            output_handler.handle_data(data, should_evaluate=not client.stop_reason)
        elif process.poll() is not None:  # a background process of the command may hold the pipe open
            break
    output_handler.flush_partial_line()
    stop_reason = client.wait_for_stop_request(timeout_s=0.01)  # Slurm signals a step's processes one at a time
    if stop_reason and (is_signaled or stop_reason not in _UNSIGNALLED_REASONS):
        return RankOutcome(stop_reason.end_cause)
    return _build_outcome(context, process.returncode, output_handler, read_oom_kill_count() > initial_oom_kill_count)


def _forward_stop_request(
    reason: StopReason, stop_signal: signal.Signals | None, process: subprocess.Popen[bytes]
) -> bool:
    """Return whether ``process`` has been signaled. Without a ``stop_signal``, it runs until its job ends."""
    if reason == StopReason.STOP:
        process.kill()
    elif stop_signal and not (reason == StopReason.SIGNAL and stop_signal == signal.SIGTERM):
        process.send_signal(stop_signal)
    return bool(stop_signal) or reason in (StopReason.STOP, StopReason.SIGNAL)


def _build_argv(context: AttemptContext, program: CommandProgram) -> list[str]:
    settings, snapshot = context.settings, context.open_code_snapshot()
    placeholder_values = get_placeholder_values(settings, context.spec, context.rank_info)
    argv: list[str] = []
    for argument in program.argv:
        if argument == "{params}":
            for name, value in get_trial_params(settings, context.spec).items():
                value_text = format_value(value)
                argv += [f"--{name}={value_text}"] if value_text.startswith("-") else [f"--{name}", value_text]
        elif os.path.isfile(argument) and (argv or "/" in argument):
            argv.append(snapshot.map_path(argument))
        else:
            argv.append(substitute_placeholders(argument, placeholder_values))
    if settings.runtime.container and not is_pyxis_image(settings.runtime):
        return wrap_in_container(context.study_directory.path, settings, argv)
    return argv


def _build_environment(context: AttemptContext, program: CommandProgram) -> dict[str, str]:
    env, snapshot = dict(os.environ), context.open_code_snapshot()
    import_path = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *context.settings.runtime.import_path]
    if "-m" in program.argv[:3] and snapshot.roots:
        import_path.insert(0, os.getcwd())
        env["PYTHONSAFEPATH"] = "1"  # otherwise `python -m` searches the working directory first
    if import_path:
        env["PYTHONPATH"] = os.pathsep.join(map(snapshot.map_path, import_path))
    return env


def _build_outcome(
    context: AttemptContext, exit_status: int, output_handler: _OutputHandler, is_oom_killed: bool
) -> RankOutcome:
    rank_info, metric_names = context.rank_info, context.settings.program.metric_names
    values = output_handler.reporter.get_last_values()
    if exit_status < 0 or (exit_status and is_oom_killed):
        return classify_exit_status(exit_status, is_oom_killed)
    if exit_status == 0 and rank_info.rank:
        return RankOutcome(AttemptEndCause.RESULT)
    if exit_status == 0 and (values or not metric_names):
        return build_result_outcome(values, context.settings.search)
    with suppress(OSError):
        path = context.trial_directory.get_traceback_path(context.spec.attempt_index, rank_info.rank)
        path.write_text("Last lines of output:\n" + "\n".join(output_handler.last_lines) + "\n")
    return classify_command_failure(exit_status, list(output_handler.last_lines), metric_names, rank_info.world_size)


class _OutputHandler:
    """Copies the command's output to the attempt's log, and reports the parsed metrics."""

    def __init__(self, context: AttemptContext) -> None:
        self.reporter = Reporter(context, get_trial_params(context.settings, context.spec))
        self.reporter.continue_report_count()
        self.last_lines: deque[str] = deque(maxlen=20)
        self._parser = MetricParser(context.settings.program.metric_names if context.rank_info.rank == 0 else [])
        self._partial_line = b""

    def handle_data(self, data: bytes, should_evaluate: bool) -> None:
        with suppress(OSError):
            os.write(1, data)
        self._parse_data(data, should_evaluate)

    def flush_partial_line(self) -> None:
        self._parse_data(b"\n", should_evaluate=False)

    def _parse_data(self, data: bytes, should_evaluate: bool) -> None:
        *lines, partial_line = (self._partial_line + data).replace(b"\r", b"\n").split(b"\n")
        self._partial_line = partial_line[-_MAX_LINE_BYTES:]
        for line in (line.decode(errors="replace") for line in lines if line.strip()):
            self.last_lines.append(line[:1000])
            if report := self._parser.parse_line(line):
                self.reporter.report_values(*report, should_evaluate=should_evaluate)
