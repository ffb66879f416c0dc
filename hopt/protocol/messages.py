"""The message types, and their encoding: one line of JSON each, after a prefix."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, get_args

from hopt.protocol.attempt_spec import AttemptSpec, RankOutcome
from hopt.store.enums import Capability, StopReason
from hopt.store.records import IntermediateResult
from hopt.store.settings import Point

_PREFIX = b"@hopt "
_MAX_TEXT_BYTES = 500  # srun splits lines that are longer than 1,024 bytes


# From the worker to its runners


class StartAttempt(NamedTuple):
    spec: AttemptSpec


class TerminateAttempt(NamedTuple):
    """A request to send SIGTERM to the attempt.

    SIGKILL follows within seconds if ``is_urgent``, and otherwise after a grace period for saving a checkpoint.
    """

    sequence_number: int
    is_urgent: bool


# From the worker to an attempt, relayed by the runners


class StopRequest(NamedTuple):
    sequence_number: int
    stop_reason: StopReason


class SaveRequest(NamedTuple):
    sequence_number: int


class ReportDecision(NamedTuple):
    """The reply to a ``Report``. With no ``stop_reason`` the trial continues."""

    sequence_number: int
    stop_reason: StopReason | None


class DeadlineUpdate(NamedTuple):
    sequence_number: int
    remaining_s: float


# From a runner to the worker


class RunnerReady(NamedTuple):
    rank: int
    world_size: int
    node: str
    address: str
    srun_address: str


class FreePorts(NamedTuple):
    """Three free ports for one attempt. Sent per slot before ``RunnerReady``, and before each ``AttemptExited``."""

    rank: int
    ports: list[int]


class SignalReceived(NamedTuple):
    signal_number: int


class AttemptExited(NamedTuple):
    sequence_number: int
    rank: int
    outcome: RankOutcome
    ended_at: float


# From an attempt to the worker, relayed by its runner


class Report(NamedTuple):
    """An intermediate result: for early stopping at ``rung_index``, or for the user's pruner if that is None."""

    sequence_number: int
    result: IntermediateResult
    rung_index: int | None
    can_pause: bool = True  # False once the trial has found state that a checkpoint cannot restore


class UnrestoredVariables(NamedTuple):
    sequence_number: int
    names: list[str]


class CapabilityDetected(NamedTuple):
    sequence_number: int
    capability: Capability


class AttemptWarning(NamedTuple):
    sequence_number: int
    topic: str
    text: str


# Between an attempt and its runner


class Handshake(NamedTuple):
    auth_token: str


class OutcomeReport(NamedTuple):
    outcome: RankOutcome


class OutcomeAcknowledgement(NamedTuple):
    sequence_number: int


# Between the worker and its Optuna process


class SuggestionRequest(NamedTuple):
    pass


class Suggestion(NamedTuple):
    point: Point
    system_attrs: dict[str, Any]


class PruningRequest(NamedTuple):
    trial_number: int


class PruningDecision(NamedTuple):
    should_prune: bool
    system_attrs: dict[str, Any]


class OptunaFailure(NamedTuple):
    error: str


class RawOutput(NamedTuple):
    """A line that is not a message, such as srun's or a library's output."""

    text: str


AttemptRequest = StopRequest | SaveRequest | ReportDecision | DeadlineUpdate
AttemptNotification = Report | CapabilityDetected | AttemptWarning | UnrestoredVariables
Message = (
    StartAttempt
    | TerminateAttempt
    | AttemptRequest
    | RunnerReady
    | FreePorts
    | SignalReceived
    | AttemptExited
    | AttemptNotification
    | Handshake
    | OutcomeReport
    | OutcomeAcknowledgement
    | SuggestionRequest
    | Suggestion
    | PruningRequest
    | PruningDecision
    | OptunaFailure
    | RawOutput
)

_MESSAGE_TYPES = {message_type.__name__: message_type for message_type in get_args(Message)}
_FIELD_DECODERS: dict[str, Callable[[Any], Any]] = {
    "spec": AttemptSpec.from_json,
    "outcome": RankOutcome.from_json,
    "result": IntermediateResult._make,
    "stop_reason": StopReason,
    "capability": Capability,
}


def encode_message(message: Message) -> bytes:
    return _PREFIX + json.dumps([type(message).__name__, *message], separators=(",", ":")).encode() + b"\n"


def decode_message(line: bytes) -> Message:
    # Any user of a node can write to a runner's port, so malformed input must not raise an exception.
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        type_name, *values = json.loads(line.partition(_PREFIX)[2])
        message_type = _MESSAGE_TYPES[type_name]
        fields = zip(message_type._fields, values, strict=True)
        return message_type(*(_decode_field(name, value) for name, value in fields))
    return RawOutput(line.decode(errors="replace"))


def _decode_field(name: str, value: Any) -> Any:
    return _FIELD_DECODERS[name](value) if name in _FIELD_DECODERS and value is not None else value


class MessageDecoder:
    """Splits a byte stream into messages."""

    def __init__(self) -> None:
        self._partial_line = b""

    def decode_messages(self, data: bytes) -> list[Message]:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        return [decode_message(line) for line in lines]


def truncate_text(text: str) -> str:
    """Return ``text`` on one line, truncated to ``_MAX_TEXT_BYTES`` of JSON."""
    text = " ".join(text[: 4 * _MAX_TEXT_BYTES].split())[:_MAX_TEXT_BYTES].encode(errors="replace").decode()
    while len(json.dumps(text)) > _MAX_TEXT_BYTES:
        text = text[: len(text) * 3 // 4] + "..."
    return text
