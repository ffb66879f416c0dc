"""An attempt's connection to its runner, and the state of the requests received by message or by signal."""

from __future__ import annotations

import math
import os
import queue
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from hopt.protocol.attempt_spec import AttemptSpec, RankOutcome
from hopt.protocol.messages import (
    AttemptWarning,
    CapabilityDetected,
    DeadlineUpdate,
    Handshake,
    Message,
    MessageDecoder,
    OutcomeAcknowledgement,
    OutcomeReport,
    Report,
    ReportDecision,
    SaveRequest,
    StopRequest,
    UnrestoredVariables,
    encode_message,
    truncate_text,
)
from hopt.store.enums import Capability, StopReason
from hopt.store.records import IntermediateResult

_REASONS_BY_PRIORITY = (None, *StopReason)
_DECISION_TIMEOUT_S = 120


class TrialInterrupted(SystemExit):
    """Unwinds a trial that has paused or was stopped early. ``except Exception`` does not catch it."""


def select_stop_reason(*reasons: str | None) -> StopReason | None:
    """Return the highest-priority item of ``reasons``. Strings are accepted, as enum members unpickle as strings."""
    return _REASONS_BY_PRIORITY[max(map(_REASONS_BY_PRIORITY.index, reasons))]


class RunnerClient:
    def __init__(self, spec: AttemptSpec, runner_port: int) -> None:
        self.stop_reason: StopReason | None = None  # if set, the trial must stop at its next safe point
        self._stop_reasons: set[StopReason] = set()
        self.can_pause_at_rungs = True
        self.is_save_requested = False
        self.deadline = time.monotonic() + (math.inf if spec.remaining_s is None else spec.remaining_s)
        # This callback runs for each stop or save request, on the receiver thread or in a signal handler.
        self.request_callback: Callable[[], None] = lambda: None
        self.is_pausable = False
        self.outcome: RankOutcome | None = None
        self._sequence_number = spec.sequence_number
        self._capabilities = set(spec.capabilities)
        self._pid = os.getpid()
        self._decisions: queue.SimpleQueue[ReportDecision] = queue.SimpleQueue()
        self._acknowledgements: queue.SimpleQueue[OutcomeAcknowledgement] = queue.SimpleQueue()
        self._socket: socket.socket | None = None  # None under `hopt debug`, which has no runner
        if runner_port:
            self._socket = socket.socket()
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.settimeout(None)
            self._socket.connect(("127.0.0.1", runner_port))
            self._send_message(Handshake(spec.auth_token))
            threading.Thread(
                target=self._receive_messages, args=(self._socket,), name="hopt-runner-client", daemon=True
            ).start()

    def send_warning(self, topic: str, text: str) -> None:
        """Show ``text`` in the attempt's log and in ``hopt status``. The event log stores each ``topic`` once."""
        with suppress(OSError):
            print(f"hopt: {text}", flush=True)
        self._send_message(AttemptWarning(self._sequence_number, topic, truncate_text(text)))

    def declare_capability(self, capability: Capability) -> None:
        if capability not in self._capabilities:
            self._capabilities.add(capability)
            self._send_message(CapabilityDetected(self._sequence_number, capability))

    def request_decision(self, result: IntermediateResult, rung_index: int | None = None) -> None:
        """Send ``result`` and block until the worker has evaluated it, so that a stopped trial runs no further step."""
        self._send_message(Report(self._sequence_number, result, rung_index, self.can_pause_at_rungs))
        with suppress(queue.Empty):
            self._decisions.get(timeout=_DECISION_TIMEOUT_S)

    @property
    def forced_stop_reason(self) -> StopReason | None:
        """The stop reason that would apply without a pause at a rung."""
        return select_stop_reason(None, *(self._stop_reasons - {StopReason.RUNG}))

    def refuse_rung_pauses(self) -> None:
        self.can_pause_at_rungs = False
        self._update_stop_reason()

    def send_unrestored_variables(self, names: list[str]) -> None:
        for name in names:  # one message each, because srun splits long lines
            self._send_message(UnrestoredVariables(self._sequence_number, [truncate_text(name)]))

    def send_outcome(self, outcome: RankOutcome) -> None:
        """Send ``outcome`` to the runner.

        Only the first outcome is sent, so a trial that catches ``TrialInterrupted`` cannot produce a result.
        """
        if self.outcome is None:
            self.outcome = outcome
            self._send_message(OutcomeReport(outcome))
            if self._socket:
                self._acknowledgements.get()
            else:
                print(f"hopt: The trial ended: {outcome.cause} {outcome.error or outcome.values or ''}")

    def end_attempt(self, reason: StopReason) -> TrialInterrupted:
        """Send the outcome for ``reason``, and return the exception that the caller must raise."""
        self.send_outcome(RankOutcome(reason.end_cause))
        return TrialInterrupted(0)

    def wait_for_stop_request(self, timeout_s: float) -> StopReason | None:
        # This method polls, because a signal handler cannot safely acquire the lock of a threading.Event.
        deadline = time.monotonic() + timeout_s
        while not self.stop_reason and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.stop_reason

    def install_signal_handlers(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGTERM, signal.SIGUSR1):
                signal.signal(signal_number, self.handle_signal)

    @property
    def is_handling_sigterm(self) -> bool:
        """Whether hopt's SIGTERM handler is installed; False if the trial has replaced the handler."""
        return signal.getsignal(signal.SIGTERM) == self.handle_signal

    def handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        # With no state to save, SIGTERM takes its default action. The signal has also killed the trial's child
        # processes, so a value that the trial returned afterwards would be unreliable.
        if signal_number == signal.SIGTERM and (not self.is_pausable or os.getpid() != self._pid):
            signal.signal(signal_number, signal.SIG_DFL)
            os.kill(os.getpid(), signal_number)
        elif os.getpid() == self._pid and (signal_number == signal.SIGTERM or self.is_pausable):
            self.record_stop_request(StopReason.SIGNAL)

    def _send_message(self, message: Message) -> None:
        if self._socket:
            self._socket.sendall(encode_message(message))

    def record_stop_request(self, reason: StopReason) -> None:
        self._stop_reasons.add(reason)
        self._update_stop_reason()
        self.request_callback()

    def _update_stop_reason(self) -> None:
        ignored_reasons = set() if self.can_pause_at_rungs else {StopReason.RUNG}
        self.stop_reason = select_stop_reason(None, *(self._stop_reasons - ignored_reasons))

    def _receive_messages(self, connection: socket.socket) -> None:
        decoder = MessageDecoder()
        with suppress(OSError):
            while data := connection.recv(1 << 16):
                for message in decoder.decode_messages(data):
                    self._handle_message(message)
        os.killpg(0, signal.SIGKILL)  # the runner has exited, so the trial will be dispatched to another runner

    def _handle_message(self, message: Message) -> None:
        if isinstance(message, StopRequest | ReportDecision) and message.stop_reason:
            self.record_stop_request(message.stop_reason)
        if isinstance(message, SaveRequest):
            self.is_save_requested = True
            self.request_callback()
        elif isinstance(message, DeadlineUpdate):
            self.deadline = time.monotonic() + message.remaining_s
        elif isinstance(message, ReportDecision):
            self._decisions.put(message)
        elif isinstance(message, OutcomeAcknowledgement):
            self._acknowledgements.put(message)
