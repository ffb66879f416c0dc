"""The trial's side of ``hopt debug --check-resume``: pauses at given steps, and records the state after each."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from hopt.store.enums import StopReason
from hopt.trial.runner_client import RunnerClient
from hopt.trial.snapshot.array_kinds import ARRAY_VIEW, TENSOR, BufferKind
from hopt.trial.snapshot.digests import compute_digest
from hopt.trial.snapshot.graph_capture import GraphCapture
from hopt.trial.snapshot.graph_walk import Visit, format_visit_path
from hopt.trial.snapshot.iterator_kinds import LOADER_ITERATOR_NAME
from hopt.trial.snapshot.kind import Priority
from hopt.trial.snapshot.pickled_kinds import IMMUTABLE
from hopt.trial.snapshot.resource_kinds import RNG

CHECK_VARIABLE = "HOPT_RESUME_CHECK"  # JSON: the steps after which to pause, and the last step
_STEP_COUNT_FILE_NAME = "hopt-check-steps"
_STATES_FILE_NAME = "hopt-check-states"
_ADDRESS_PATTERN = re.compile(r" at 0x[0-9a-f]+")
_MAX_VALUE_LENGTH = 60
DIGEST_PREFIX = "checksum "


class RecordedState(NamedTuple):
    step_count: int
    values: dict[str, str]  # by path: the value of an atom, or the checksum of other data


class ResumeCheck:
    def __init__(self, trial_path: Path, client: RunnerClient) -> None:
        self._trial_path, self._client = trial_path, client
        self._pause_steps, self._last_step = json.loads(os.environ[CHECK_VARIABLE])
        path = trial_path / _STEP_COUNT_FILE_NAME
        self._step_count = int(path.read_text()) if path.exists() else 0

    def count_step(self) -> None:
        self._step_count += 1
        (self._trial_path / _STEP_COUNT_FILE_NAME).write_text(str(self._step_count))
        if self._step_count in self._pause_steps:
            self._client.record_stop_request(StopReason.SIGNAL)
        if self._step_count >= self._last_step:
            self._client.record_stop_request(StopReason.STOP)

    def record_state(self, capture: GraphCapture) -> None:
        values: dict[str, str] = {}
        for visit in capture.visits.values():
            if visit.priority is Priority.REQUIRED:
                for path, text in _list_values(visit, capture):
                    values[path] = f"{values[path]}, {text}" if path in values else text
        with open(self._trial_path / _STATES_FILE_NAME, "a") as file:
            print(json.dumps([self._step_count, values]), file=file)


def read_recorded_states(trial_path: Path) -> list[RecordedState]:
    path = trial_path / _STATES_FILE_NAME
    return [RecordedState(*json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def _list_values(visit: Visit, capture: GraphCapture) -> list[tuple[str, str]]:
    kind = visit.kind
    if any(ancestor.kind.name == LOADER_ITERATOR_NAME for ancestor in visit.iterate_ancestors()):
        return []  # its records differ after a resume, and its batches are compared through their effects
    if isinstance(kind, BufferKind) or visit.digest:
        return [(format_visit_path(visit), _format_digest(repr(visit.digest or kind.get_digest(visit.value))))]
    if kind is RNG:
        return [(f"the RNG {format_visit_path(visit)}", _format_digest(repr(visit.state["state"])))]
    if kind in (IMMUTABLE, TENSOR, ARRAY_VIEW) or (visit.parent and visit.parent.kind is RNG):
        return []
    return [
        (format_visit_path(Visit(child, kind, visit, key, visit.priority)), _format_value(child))
        for key, child in visit.state.items()
        if id(child) not in capture.visits
        and not (type(child) is int and child in capture.visits)
        and (visit.parent or kind.get_child_priority(visit.value, key) is Priority.REQUIRED)
    ]


def _format_value(value: object) -> str:
    text = _ADDRESS_PATTERN.sub("", repr(value))
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}... ({_format_digest(text)[-8:]})"


def _format_digest(text: str) -> str:
    return DIGEST_PREFIX + compute_digest([text.encode(errors="replace")]).hex()[:12]
