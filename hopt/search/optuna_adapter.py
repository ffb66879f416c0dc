"""An in-memory Optuna study that replicates the event log, so that samplers and pruners see every worker's trials."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.trial import FrozenTrial
from optuna.trial import TrialState as OptunaState

from hopt.search.optuna_conversion import OptunaConverter
from hopt.search.optuna_internals import TPE_CACHE_ATTR_PREFIX, MutableStorage
from hopt.search.point_sequence import PointSequence
from hopt.store.enums import AttemptEndCause, TrialState
from hopt.store.records import TrialRecord
from hopt.store.settings import Point
from hopt.store.state import StudyState

_PARAMETER_DEPENDENT_CAUSES = (AttemptEndCause.RESULT, AttemptEndCause.EXCEPTION)  # unlike hardware faults


class OptunaAdapter:
    """``warm_start_trials`` come from another study, and precede this study's trials in the sampler's history."""

    def __init__(
        self, state: StudyState, sampler: Any, pruner: Any, warm_start_trials: Sequence[TrialRecord] = ()
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._state = state
        self._point_sequence = PointSequence(state.settings.search)
        self._converter = OptunaConverter(self._point_sequence.space)
        self._storage = MutableStorage()
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=state.settings.id,  # equal in all workers, as Hyperband derives brackets from study_name
            sampler=sampler,
            pruner=pruner or optuna.pruners.NopPruner(),
            directions=state.settings.search.directions,
        )
        self._trial_number_offset = len(warm_start_trials)
        self._synced_revisions: list[int] = []
        for trial_number, record in enumerate(warm_start_trials):
            self._storage.put_trial(trial_number, self._convert_trial(record, record.point or {}))

    def suggest_params(self) -> tuple[Point, dict[str, Any]]:
        """Return a new trial's point, and the system attributes that the sampler set on the trial."""
        self._sync_trials()
        trial = self._study.ask(self._converter.distributions)
        system_attrs = self._get_changed_system_attrs(trial.number, {})
        self._storage.truncate_trials(trial.number)  # only the event log creates trials and numbers them
        return self._converter.to_point(trial.params), system_attrs

    def evaluate_report(self, trial_number: int) -> tuple[bool, dict[str, Any]]:
        """Return whether the pruner prunes ``trial_number`` at its last report, and the changed system attributes."""
        self._sync_trials()
        trial = self._storage.get_trial(self._trial_number_offset + trial_number)
        previous_attrs = dict(trial.system_attrs)
        should_prune = bool(self._study.pruner.prune(self._study, trial))
        return should_prune, self._get_changed_system_attrs(trial.number, previous_attrs)

    def _get_changed_system_attrs(self, trial_number: int, previous_attrs: dict[str, Any]) -> dict[str, Any]:
        """Return the changed system attributes, which other workers' samplers and pruners read from the event log."""
        return {
            name: value
            for name, value in self._storage.get_trial(trial_number).system_attrs.items()
            if (name not in previous_attrs or previous_attrs[name] != value)
            and not name.startswith(TPE_CACHE_ATTR_PREFIX)
        }

    def _sync_trials(self) -> None:
        self._synced_revisions += [-1] * (len(self._state.trials) - len(self._synced_revisions))
        for record in self._state.trials:
            if self._synced_revisions[record.number] != record.revision:
                self._synced_revisions[record.number] = record.revision
                trial = self._convert_trial(record, self._point_sequence.get_trial_point(record))
                self._store_trial(self._trial_number_offset + record.number, trial)

    def _store_trial(self, trial_number: int, trial: FrozenTrial) -> None:
        state, values = trial.state, trial.values
        if state == OptunaState.COMPLETE:  # after_trial evaluates constraints, and requires a RUNNING trial
            trial.state = OptunaState.RUNNING
            self._storage.put_trial(trial_number, trial)
            self._study.sampler.after_trial(self._study, trial, state, values)
            trial = self._storage.get_trial(trial_number)
            trial.state = state
        self._storage.put_trial(trial_number, trial)

    def _convert_trial(self, record: TrialRecord, point: Point) -> FrozenTrial:
        """Convert ``record``. Pruner results keep their steps; a rung's step is in thousandths of the trial length."""
        curve = {
            int(result.step): math.nan if result.value is None else result.value for result in record.pruner_results
        }
        for fraction, (_, value, best_value, _) in zip(
            self._state.settings.search.rungs, record.rung_results, strict=False
        ):
            curve[round(1000 * fraction)] = math.nan if value is None or best_value is None else best_value
        if record.state == TrialState.FAILED and record.attempts[-1].cause in _PARAMETER_DEPENDENT_CAUSES:
            curve[1 + max(curve, default=0)] = math.nan
        return self._converter.to_frozen_trial(record, point, curve)
