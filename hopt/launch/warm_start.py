"""``learn_from``: selects the trials of an earlier study that a new study's sampler can use."""

from __future__ import annotations

import os
from dataclasses import replace

from hopt.errors import SettingError
from hopt.search.point_sequence import PointSequence
from hopt.search.space import Space
from hopt.store.discovery import find_study
from hopt.store.enums import TrialState
from hopt.store.records import TrialRecord
from hopt.store.settings import SearchSettings
from hopt.store.store import Store

_USABLE_STATES = (TrialState.COMPLETED, TrialState.STOPPED, TrialState.WAITING)


def load_warm_start_trials(study_path: str | os.PathLike[str], search: SearchSettings) -> list[TrialRecord]:
    """Return the trials at ``study_path`` that have a result, with their points mapped into the space of ``search``.

    Trials outside that space are omitted.
    """
    source_store = Store(find_study(str(study_path)))
    if (directions := source_store.settings.search.directions) != search.directions:
        raise SettingError(f"learn_from refers to a study with another direction: {directions}.")
    source_points, space = PointSequence(source_store.settings.search), Space.from_json(search.space)
    trials, sizes_by_name, last_error = [], space.shape, "the study has no results"
    for trial in source_store.state.trials:
        if (trial.values or trial.rung_results) and trial.state in _USABLE_STATES:
            params = {
                name: value for name, value in source_points.get_trial_params(trial).items() if name in sizes_by_name
            }
            try:
                trials.append(replace(trial, point=space.params_to_point(params, label="trial")))
            except SettingError as error:
                last_error = str(error)
    if not trials:
        raise SettingError(f"learn_from cannot use any trial of {source_store.path}: {last_error}")
    return trials
