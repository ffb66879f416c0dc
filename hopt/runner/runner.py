"""One rank's long-lived process: forks a child for each attempt, and relays messages between child and worker."""

from __future__ import annotations

import math
import os
import selectors
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field

from hopt.backends.interpreter import get_interpreter_argv, is_wrapper_command
from hopt.protocol.attempt_spec import AttemptSpec, RankOutcome
from hopt.protocol.messages import (
    AttemptExited,
    AttemptNotification,
    AttemptRequest,
    FreePorts,
    Handshake,
    Message,
    MessageDecoder,
    OutcomeAcknowledgement,
    OutcomeReport,
    ReportDecision,
    RunnerReady,
    SignalReceived,
    StartAttempt,
    StopRequest,
    TerminateAttempt,
    encode_message,
)
from hopt.protocol.rank_info import RankInfo
from hopt.runner import attempt, preload
from hopt.runner.failure_classifier import classify_exit_status
from hopt.runner.staging import remove_staged_archives, stage_archives
from hopt.store.enums import AttemptEndCause
from hopt.store.settings import CommandProgram, StudySettings
from hopt.store.study_directory import StudyDirectory
from hopt.util.host_resources import find_free_ports, read_oom_kill_count
from hopt.util.signals import SignalPipe

# Timeouts for an attempt to exit, after which it receives SIGKILL.
_URGENT_EXIT_TIMEOUT_S = 2
_FAILED_RANK_TIMEOUT_S = 5  # the other ranks are blocked until a failed rank exits
_WORKER_LOST_TIMEOUT_S = 10
_SAVE_TIMEOUT_S = 60
_EXIT_HANDLER_TIMEOUT_S = 600  # after a result, for exit handlers such as a logger's upload

_PORTS_PER_ATTEMPT = 3


def main(study_path: str, restart_flag: str = "") -> None:
    """Run the runner. ``restart_flag`` is set if it re-executed itself because a preload made forking unsafe."""
    initial_environment = dict(os.environ)
    signal_pipe = SignalPipe((signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD))
    settings, rank_info = StudySettings.load(StudyDirectory(study_path).settings_path), RankInfo.from_environment()
    preload.configure_cpus(settings)
    stage_directory = stage_archives(settings, rank_info)
    is_python_program = not isinstance(settings.program, CommandProgram)
    is_preloaded = is_python_program and preload.is_fork_enabled() and not is_wrapper_command(settings.runtime)
    if is_preloaded:
        if rank_info.world_size > 1:
            os.environ["RANK"] = str(rank_info.rank)  # Lightning reads RANK on import
        preload.import_modules(settings.runtime.preload_modules, is_essential_only=bool(restart_flag))
        is_preloaded = preload.is_fork_safe()
        if not is_preloaded and not restart_flag:  # pyarrow, for example, starts a thread on import
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            os.execve(sys.executable, [*get_interpreter_argv(), *sys.argv, "restarted"], initial_environment)
    Runner(settings, rank_info, signal_pipe, should_exec=is_python_program and not is_preloaded).run_event_loop()
    remove_staged_archives(stage_directory, rank_info)
    os._exit(0)  # finalizing torch would hold the allocation for another half second


@dataclass
class _AttemptProcess:
    spec: AttemptSpec
    pid: int
    initial_oom_kill_count: int
    kill_deadline: float = math.inf
    outcome: RankOutcome | None = None
    outcome_received_at: float | None = None
    connections: list[socket.socket] = field(default_factory=list)  # from this process and its descendants
    stop_request: StopRequest | None = None  # also sent to processes that connect later

    def signal_process_group(self, signal_number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal_number)

    def schedule_kill(self, timeout_s: float) -> None:
        self.kill_deadline = min(self.kill_deadline, time.monotonic() + timeout_s)

    def terminate_process_group(self, timeout_s: float) -> None:
        self.schedule_kill(timeout_s)
        for signal_number in (signal.SIGTERM, signal.SIGCONT):
            self.signal_process_group(signal_number)

    def relay_request(self, request: AttemptRequest) -> None:
        if isinstance(request, StopRequest | ReportDecision) and request.stop_reason:
            self.stop_request = StopRequest(request.sequence_number, request.stop_reason)
        line = encode_message(request)
        for connection in self.connections:
            with suppress(OSError):
                connection.sendall(line)


class Runner:
    """Reads the worker's messages from stdin and writes messages for the worker to stdout.

    With ``should_exec``, each forked child starts a new interpreter for its attempt.
    """

    def __init__(
        self, settings: StudySettings, rank_info: RankInfo, signal_pipe: SignalPipe, should_exec: bool
    ) -> None:
        self._settings, self._rank_info, self._signal_pipe = settings, rank_info, signal_pipe
        self._should_exec = should_exec
        self._processes: dict[int, _AttemptProcess] = {}  # keyed by sequence number
        self._worker_decoder = MessageDecoder()
        self._is_worker_connected = True
        # A socket rather than a pipe, so that the processes which a trial spawns can report too.
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._connections: dict[socket.socket, tuple[MessageDecoder, _AttemptProcess | None]] = {}
        self._selector = selectors.PollSelector()
        self._selector.register(0, selectors.EVENT_READ, self._read_worker_messages)
        self._selector.register(signal_pipe, selectors.EVENT_READ, self._handle_signals)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept_connection)

    def run_event_loop(self) -> None:
        """Run until the worker has closed stdin and every attempt has exited."""
        rank_info = self._rank_info
        address, srun_address = rank_info.get_addresses()
        for _ in range(self._settings.trials_per_job):
            self._send_to_worker(self._find_free_ports())
        self._send_to_worker(RunnerReady(rank_info.rank, rank_info.world_size, rank_info.node, address, srun_address))
        while self._is_worker_connected or self._processes:
            next_kill_at = min((process.kill_deadline for process in self._processes.values()), default=math.inf)
            for selector_key, _ in self._selector.select(min(60, next_kill_at - time.monotonic())):
                selector_key.data(selector_key.fileobj)
            for process in self._processes.values():
                if time.monotonic() >= process.kill_deadline:
                    process.kill_deadline = math.inf
                    process.signal_process_group(signal.SIGKILL)

    def _find_free_ports(self) -> FreePorts:
        return FreePorts(self._rank_info.rank, find_free_ports(_PORTS_PER_ATTEMPT))

    def _send_to_worker(self, *messages: Message) -> None:
        with suppress(OSError):  # the worker has exited, so EOF on stdin follows
            os.write(1, b"".join(map(encode_message, messages)))

    def _read_worker_messages(self, _: object) -> None:
        data = os.read(0, 1 << 16)
        for message in self._worker_decoder.decode_messages(data):
            if isinstance(message, StartAttempt):
                self._start_attempt(message.spec)
            elif isinstance(message, TerminateAttempt) and message.sequence_number in self._processes:
                timeout_s = _URGENT_EXIT_TIMEOUT_S if message.is_urgent else _SAVE_TIMEOUT_S
                self._processes[message.sequence_number].terminate_process_group(timeout_s)
            elif isinstance(message, AttemptRequest) and message.sequence_number in self._processes:
                self._processes[message.sequence_number].relay_request(message)
        if not data:
            self._is_worker_connected = False
            self._selector.unregister(0)
            for process in self._processes.values():
                process.terminate_process_group(_WORKER_LOST_TIMEOUT_S)

    def _start_attempt(self, spec: AttemptSpec) -> None:
        oom_kill_count, runner_port = read_oom_kill_count(), self._listener.getsockname()[1]
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        if (pid := os.fork()) == 0:
            try:
                self._signal_pipe.close()
                for connection in (self._listener, *self._connections):
                    connection.close()
                os.setpgid(0, 0)
                attempt.start_forked_attempt(self._settings, spec, self._rank_info, runner_port, self._should_exec)
            finally:
                os._exit(1)
        with suppress(OSError):  # both parent and child set the process group, as either may run first
            os.setpgid(pid, pid)
        self._processes[spec.sequence_number] = _AttemptProcess(spec, pid, oom_kill_count)

    def _handle_signals(self, _: object) -> None:
        for signal_number in self._signal_pipe.read_signals() - {signal.SIGCHLD}:
            self._send_to_worker(SignalReceived(signal_number))
        for process in list(self._processes.values()):
            pid, wait_status = os.waitpid(process.pid, os.WNOHANG)
            if pid:
                self._handle_exit(process, wait_status)

    def _handle_exit(self, process: _AttemptProcess, wait_status: int) -> None:
        sequence_number = process.spec.sequence_number
        del self._processes[sequence_number]
        process.signal_process_group(signal.SIGKILL)  # loader workers and any other remaining descendants
        for connection in list(process.connections):
            self._close_connection(connection)
        is_oom_killed = wait_status != 0 and read_oom_kill_count() > process.initial_oom_kill_count
        outcome = process.outcome or classify_exit_status(os.waitstatus_to_exitcode(wait_status), is_oom_killed)
        ended_at = process.outcome_received_at or time.time()
        self._send_to_worker(
            self._find_free_ports(), AttemptExited(sequence_number, self._rank_info.rank, outcome, ended_at)
        )

    def _accept_connection(self, _: object) -> None:
        connection, _ = self._listener.accept()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        self._connections[connection] = MessageDecoder(), None
        self._selector.register(connection, selectors.EVENT_READ, self._read_attempt_messages)

    def _read_attempt_messages(self, connection: socket.socket) -> None:
        if connection not in self._connections:
            return
        decoder, process = self._connections[connection]
        try:
            data = connection.recv(1 << 16)
            if not data or not (process or b"\n" in data):
                raise ConnectionError
            for message in decoder.decode_messages(data):
                if not process:
                    process = self._authenticate_connection(connection, message)
                elif isinstance(message, OutcomeReport):
                    self._record_outcome(process, message.outcome)
                    connection.sendall(encode_message(OutcomeAcknowledgement(process.spec.sequence_number)))
                elif isinstance(message, AttemptNotification):
                    self._send_to_worker(message)
        except OSError:
            self._close_connection(connection)

    def _authenticate_connection(self, connection: socket.socket, message: Message) -> _AttemptProcess:
        """Check that a connection's first message contains an attempt's ``auth_token``.

        Any user of the node can reach the port.
        """
        for process in self._processes.values():
            if isinstance(message, Handshake) and message.auth_token == process.spec.auth_token:
                self._connections[connection] = self._connections[connection][0], process
                process.connections.append(connection)
                if process.stop_request:
                    connection.sendall(encode_message(process.stop_request))
                return process
        raise ConnectionError

    def _record_outcome(self, process: _AttemptProcess, outcome: RankOutcome) -> None:
        if not process.outcome:
            process.outcome, process.outcome_received_at = outcome, time.time()
        if outcome.cause == AttemptEndCause.RESULT:
            process.schedule_kill(_EXIT_HANDLER_TIMEOUT_S)
        elif self._rank_info.world_size > 1 and outcome.error is not None:
            process.schedule_kill(_FAILED_RANK_TIMEOUT_S)
        else:
            process.schedule_kill(_SAVE_TIMEOUT_S)

    def _close_connection(self, connection: socket.socket) -> None:
        _, process = self._connections.pop(connection)
        if process:
            process.connections.remove(connection)
        self._selector.unregister(connection)
        connection.close()
