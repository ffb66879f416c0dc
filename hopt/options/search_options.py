"""The search options of an optimize call or a study file, and their conversion into stored settings."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from hopt.errors import SettingError
from hopt.scheduling.early_stopping import RUNG_FRACTIONS
from hopt.search.space import Space, validate_strategy
from hopt.store.settings import MAX_TRIALS, SearchSettings
from hopt.util.validation import format_suggestion, parse_bool, parse_float, parse_int

_DIRECTIONS = ("minimize", "maximize")


@dataclass(frozen=True)
class SearchOptions:
    """The unvalidated search options. docs/reference/search-options.rst describes each option."""

    nb_trials: int | None = None
    nb_workers: int | None = None
    direction: str | Sequence[str] = "minimize"
    seed: int | None = None
    sampler: Any = None
    pruner: Any = None
    budget_hours: float | None = None
    early_stopping: bool | None = None
    trial_length: float | str | None = None
    starting_points: Sequence[Mapping[str, Any]] = ()
    learn_from: str | os.PathLike[str] | None = None
    enable_auto_resubmit: bool = True
    dry_run: bool = False
    should_abort_on_failures: bool = True  # internal: test-tube's local pools run every trial

    @classmethod
    def from_keywords(cls, **keywords: Any) -> SearchOptions:
        valid_names = [option.name for option in fields(cls) if option.name != "should_abort_on_failures"]
        for name in keywords.keys() - valid_names:
            raise SettingError(f"A search has no setting {name!r}. {format_suggestion(name, valid_names)}")
        return cls(**keywords)

    def build_settings(self, strategy: str, space: Space) -> SearchSettings:
        validate_strategy(strategy)
        for name in ("sampler", "learn_from"):
            if getattr(self, name) is not None and strategy != "optuna":
                raise SettingError(f"{name} needs strategy='optuna': {strategy} does not learn from results.")
        if self.sampler is not None or self.pruner is not None:
            from hopt.search.optuna_objects import validate_optuna_objects

            validate_optuna_objects(self.sampler, self.pruner)
        starting_params = [self.starting_points] if isinstance(self.starting_points, Mapping) else self.starting_points
        unique_points = {json.dumps(point): point for point in map(space.params_to_point, starting_params or ())}
        directions, trial_length = self._parse_directions(), self.trial_length
        return SearchSettings(
            strategy=strategy,
            space=space.to_json(),
            directions=directions,
            seed=int.from_bytes(os.urandom(4), "big") if self.seed is None else parse_int("seed", self.seed),
            nb_trials=self._resolve_trial_count(strategy, space),
            budget_hours=None if self.budget_hours is None else parse_float("budget_hours", self.budget_hours, 1e-6),
            starting_points=list(unique_points.values()),
            rungs=RUNG_FRACTIONS if self._should_use_early_stopping(strategy, space, len(directions)) else [],
            trial_length=trial_length
            if isinstance(trial_length, str | None)
            else parse_float("trial_length", trial_length, 1),
            has_pruner=self.pruner is not None,
            should_abort_on_failures=self.should_abort_on_failures,
        )

    def _parse_directions(self) -> list[Any]:
        directions = list(self.direction) if isinstance(self.direction, list | tuple) else [self.direction]
        for direction in directions or [None]:
            if direction not in _DIRECTIONS:
                raise SettingError(f"There is no direction {direction!r}. {format_suggestion(direction, _DIRECTIONS)}")
        return directions

    def _resolve_trial_count(self, strategy: str, space: Space) -> int:
        requested_count = parse_int("nb_trials", self.nb_trials or 0)  # in test-tube, 0 also means all trials
        if strategy == "optuna" and space.dimensions:
            trial_count = requested_count or (math.inf if self.budget_hours else space.size)
        else:
            trial_count = min(requested_count or math.inf, space.size)
        if trial_count > MAX_TRIALS and not requested_count and self.budget_hours:
            return MAX_TRIALS
        if trial_count == math.inf:
            raise SettingError("This space is infinite, so the search needs nb_trials or budget_hours.")
        if trial_count > MAX_TRIALS:
            raise SettingError(f"The search has more than {MAX_TRIALS:,} trials, hopt's limit. Set a lower nb_trials.")
        return int(trial_count)

    def _should_use_early_stopping(self, strategy: str, space: Space, objective_count: int) -> bool:
        is_requested = parse_bool("early_stopping", self.early_stopping)
        if objective_count > 1 and (is_requested or self.pruner is not None):
            raise SettingError(
                "Early stopping ranks trials by one objective. Omit early_stopping and pruner, or use one direction."
            )
        if is_requested and self.pruner is not None:
            raise SettingError("A pruner replaces hopt's early stopping. Pass either pruner or early_stopping.")
        is_default = strategy == "optuna" and self.pruner is None and objective_count == 1 and bool(space.dimensions)
        return is_default if self.early_stopping is None else is_requested
