"""Determines the cause of a rank's failure from its exception, its output or its exit status.

The patterns match other libraries' messages: frameworks raise plain RuntimeErrors, and commands produce only text.
"""

from __future__ import annotations

import re
import signal

from hopt.errors import PeerRankLostError
from hopt.protocol.attempt_spec import RankOutcome
from hopt.protocol.messages import truncate_text
from hopt.store.enums import AttemptEndCause, ErrorKind

_PATTERNS_BY_CAUSE = {
    AttemptEndCause.CUDA_MEMORY: re.compile(
        r"CUDA out of memory|CUDA error: out of memory|HIP out of memory|_STATUS_ALLOC_FAILED"
    ),
    AttemptEndCause.HOST_MEMORY: re.compile(
        r"^MemoryError|ArrayMemoryError|can't allocate memory|Cannot allocate memory"
    ),
    AttemptEndCause.DEVICE_ERROR: re.compile(
        r"\b(CUDA (error|driver|unknown)|NCCL|nccl[A-Z]|cu(DNN|BLAS) error|CUDNN_STATUS|CUBLAS_STATUS|ECC error|"
        r"No CUDA GPUs|NVIDIA driver|HIP error|Dist(Backend|Network|Store)Error|Input/output error|Stale file handle)"
    ),
}
_PEER_LOST_PATTERN = re.compile(r"Connection (closed|reset)|Broken pipe|remote process")
_NODE_FAULT_CAUSES = (AttemptEndCause.CUDA_MEMORY, AttemptEndCause.DEVICE_ERROR)
_CLASSIFIED_LINE_COUNT = 8


def classify_exception(error: BaseException, world_size: int) -> RankOutcome:
    error_text = f"{type(error).__name__}: {error}"
    cause = _match_cause(error_text)
    if cause == AttemptEndCause.EXCEPTION and isinstance(error, OSError):
        cause = AttemptEndCause.DEVICE_ERROR
    elif (
        cause == AttemptEndCause.EXCEPTION
        and "DataLoader worker" in error_text
        and re.search("killed|exited unexp", error_text)
    ):
        cause = AttemptEndCause.CRASH
    is_peer_lost = isinstance(error, PeerRankLostError) or _is_peer_lost(error_text, world_size)
    return _build_failure(cause, error_text, ErrorKind.PEER_RANK_LOST if is_peer_lost else None)


def classify_command_failure(
    exit_status: int, last_lines: list[str], metric_names: list[str], world_size: int
) -> RankOutcome:
    """Classify a command that exited with a positive ``exit_status``, or with 0 and without printing its metrics."""
    if exit_status:
        cause = _match_cause("\n".join(last_lines[-_CLASSIFIED_LINE_COUNT:]))
        error_kind, error = ErrorKind.COMMAND_FAILED, f"The command exited with status {exit_status}."
    else:
        cause, expected_output = AttemptEndCause.EXCEPTION, " and ".join(f"{name}=<number>" for name in metric_names)
        error_kind, error = ErrorKind.METRIC_MISSING, f"The command ended without printing {expected_output}."
    if last_lines:
        error += f" Last line of output: {last_lines[-1]}"
        if _is_peer_lost(last_lines[-1], world_size):
            error_kind = ErrorKind.PEER_RANK_LOST
    return _build_failure(cause, error, error_kind)


def classify_exit_status(exit_status: int, is_oom_killed: bool) -> RankOutcome:
    """Classify a process that exited without sending an outcome. Even an ``exit_status`` of 0 is then a crash."""
    if is_oom_killed:
        return RankOutcome(
            AttemptEndCause.HOST_MEMORY, error="The trial was killed for exceeding its job's memory limit."
        )
    if exit_status in (-signal.SIGTERM, -signal.SIGUSR1):
        return RankOutcome(AttemptEndCause.SIGNAL)
    if exit_status < 0:
        signal_name = next(
            (member.name for member in signal.Signals if member == -exit_status), f"signal {-exit_status}"
        )
        error = f"The trial's process was killed by {signal_name}."
        return RankOutcome(AttemptEndCause.CRASH, error=error, is_node_suspect=exit_status != -signal.SIGKILL)
    error = f"The trial's process exited with status {exit_status} before the training function returned."
    return RankOutcome(AttemptEndCause.CRASH, error=error)


def _match_cause(text: str) -> AttemptEndCause:
    causes = (cause for cause, pattern in _PATTERNS_BY_CAUSE.items() if pattern.search(text))
    return next(causes, AttemptEndCause.EXCEPTION)


def _is_peer_lost(text: str, world_size: int) -> bool:
    return world_size > 1 and bool(_PEER_LOST_PATTERN.search(truncate_text(text)))


def _build_failure(cause: AttemptEndCause, error: str, error_kind: ErrorKind | None) -> RankOutcome:
    return RankOutcome(cause, None, truncate_text(error), error_kind, is_node_suspect=cause in _NODE_FAULT_CAUSES)
