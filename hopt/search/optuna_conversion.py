"""Conversion between hopt's points and trial records and Optuna's parameters and trials."""

from __future__ import annotations

import datetime
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial
from optuna.trial import TrialState as OptunaState

from hopt.search.space import Choice, Dimension, Space
from hopt.store.enums import TrialState
from hopt.store.records import TrialRecord
from hopt.store.settings import Point

_OPTUNA_STATES = {
    TrialState.RUNNING: OptunaState.RUNNING,
    TrialState.PAUSED: OptunaState.RUNNING,
    TrialState.WAITING: OptunaState.PRUNED,
    TrialState.STOPPED: OptunaState.PRUNED,
    TrialState.COMPLETED: OptunaState.COMPLETE,
    TrialState.FAILED: OptunaState.FAIL,
    TrialState.CANCELLED: OptunaState.FAIL,
}
_PRIMITIVE_TYPES = (type(None), bool, int, float, str)


class OptunaConverter:
    def __init__(self, space: Space) -> None:
        self.distributions = {dimension.name: _to_distribution(dimension) for dimension in space.dimensions}

    def to_point(self, params: dict[str, Any]) -> Point:
        return {name: distribution.to_internal_repr(params[name]) for name, distribution in self.distributions.items()}

    def to_frozen_trial(self, record: TrialRecord, point: Point, intermediate_values: dict[int, float]) -> FrozenTrial:
        state = _OPTUNA_STATES[record.state]
        if state == OptunaState.COMPLETE and not record.values:
            state = OptunaState.FAIL  # Optuna requires a value of every COMPLETE trial
        timestamps = (record.attempts[0].started_at, record.attempts[-1].ended_at or 0) if record.attempts else (0, 0)
        started_at, ended_at = map(datetime.datetime.fromtimestamp, timestamps)
        return FrozenTrial(
            number=record.number,
            trial_id=record.number,
            state=state,
            value=None,
            values=record.values if state == OptunaState.COMPLETE else None,
            datetime_start=started_at,
            datetime_complete=max(started_at, ended_at) if state.is_finished() else None,
            params={name: self.distributions[name].to_external_repr(value) for name, value in point.items()},
            distributions={name: self.distributions[name] for name in point},
            user_attrs={},
            system_attrs=dict(record.system_attrs or {}),
            intermediate_values=intermediate_values,
        )


def _to_distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(_build_choice_labels(dimension.options))
    if dimension.is_integer:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.is_log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.is_log)


def _build_choice_labels(options: list[Any]) -> list[Any]:
    """Return a distinct primitive for each of ``options``. Optuna compares by equality, so 1, 1.0 and True collide."""
    labels = [option if isinstance(option, _PRIMITIVE_TYPES) else str(option) for option in options]
    return labels if len(set(labels)) == len(labels) else [f"{index}: {label}" for index, label in enumerate(labels)]
