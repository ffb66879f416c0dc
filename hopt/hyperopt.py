"""``HyperParamOptimizer``: test-tube's single-process search, whose space is declared inside the function."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hopt.errors import SettingError
from hopt.log import Experiment
from hopt.options.search_options import SearchOptions
from hopt.search.point_sequence import PointSequence
from hopt.search.space import Choice, Space, validate_strategy


class HyperParamOptimizer:
    def __init__(self, method: str = "grid_search", enabled: bool = True, experiment: Experiment | None = None) -> None:
        if validate_strategy(method) == "optuna":
            raise SettingError(
                f"method must be grid_search or random_search, not {method!r}. For Optuna, use HyperOptArgumentParser."
            )
        self.method, self.enabled, self.experiment = method, enabled, experiment
        self.current_iteration = 0
        self._choices: dict[str, Choice] = {}
        self._values: dict[str, Any] = {}

    def tune_uniform(self, low: float, high: float, samples: int, default: Any, name: str) -> Any:
        return self.tune_choice([random.uniform(low, high) for _ in range(samples)], default, name)

    def tune_odds(self, low: int, high: int, default: Any, name: str) -> Any:
        return self.tune_choice(range(low | 1, high + 1, 2), default, name)

    def tune_evens(self, low: int, high: int, default: Any, name: str) -> Any:
        return self.tune_choice(range(low + low % 2, high + 1, 2), default, name)

    def tune_choice(self, options: Sequence[Any], default: Any, name: str) -> Any:
        if not self.enabled:
            return default
        choice = self._choices.setdefault(name, Choice.from_options(name, options))
        return self._values.setdefault(name, choice.options[0])

    def optimize(self, fx: Callable[[HyperParamOptimizer], Any], nb_iterations: int | None = None) -> None:
        """Call ``fx(self)`` for each trial. The first call declares the space and uses each first option."""
        self._run_trial(fx)
        space = Space(list(self._choices.values()))
        search = SearchOptions(nb_trials=nb_iterations).build_settings(self.method, space)
        points = PointSequence(replace(search, starting_points=[dict.fromkeys(self._choices, 0)]))
        for point_index in range(1, search.nb_trials):
            self._values = space.point_to_params(points.get_point(point_index))
            self._run_trial(fx)

    def get_current_trial_meta(self) -> list[dict[str, Any]]:
        return [
            *({f"hypo_{name}": value} for name, value in self._values.items()),
            {"hypo_iter_nb": self.current_iteration},
        ]

    def _run_trial(self, fx: Callable[[HyperParamOptimizer], Any]) -> None:
        result = fx(self)
        if self.experiment is not None:
            self.experiment.log({**result, "hypo_iter_nb": self.current_iteration})
        self.current_iteration += 1
