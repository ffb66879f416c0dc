"""``earlier.json``: the trials of ``learn_from``, each as [state, point, values, rung results]."""

from __future__ import annotations

import json
from collections.abc import Iterable

from hopt.store.enums import TrialState
from hopt.store.records import IntermediateResult, TrialRecord


def serialize_warm_start_trials(trials: Iterable[TrialRecord]) -> bytes:
    return json.dumps([[trial.state, trial.point, trial.values, trial.rung_results] for trial in trials]).encode()


def deserialize_warm_start_trials(content: bytes) -> list[TrialRecord]:
    return [
        TrialRecord(
            number, TrialState(state), point, values, rung_results=tuple(map(IntermediateResult._make, results))
        )
        for number, (state, point, values, results) in enumerate(json.loads(content))
    ]
