"""The search space: lists of options and numeric ranges."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hopt.errors import SettingError
from hopt.store.settings import Point
from hopt.util.validation import format_suggestion, parse_float, parse_int

MAX_PARAMETERS = 1000
MAX_OPTIONS = 100_000
DEFAULT_GRID_SAMPLES = 10
STRATEGIES = ("grid_search", "random_search", "optuna")
_MAX_PRINTED_OPTIONS = 12


@dataclass(frozen=True)
class Choice:
    """A list of options. Its coordinate is an option's index."""

    name: str
    options: list[Any]

    @classmethod
    def from_options(cls, name: str, options: Any) -> Choice:
        if isinstance(options, set | frozenset):
            options = sorted(options, key=repr)  # a set's order differs between processes
        if options is None or isinstance(options, str | bytes) or not hasattr(options, "__len__") or not len(options):
            raise SettingError(f"The tunable {name!r} needs a list of at least one option, not {options!r}.")
        parse_int(f"The number of options of {name!r}", len(options), maximum=MAX_OPTIONS)
        return cls(name, list(options))

    @property
    def size(self) -> float:
        return len(self.options)

    def index_to_coordinate(self, index: int) -> float:
        return index

    def coordinate_to_index(self, coordinate: float) -> int:
        return int(coordinate)

    def fraction_to_coordinate(self, fraction: float) -> float:
        return int(fraction * len(self.options))

    def coordinate_to_value(self, coordinate: float) -> Any:
        return self.options[int(coordinate)]

    def value_to_coordinate(self, value: Any) -> float:
        expected_value = to_jsonable(value)
        for index, option in enumerate(map(to_jsonable, self.options)):
            is_float_pair = isinstance(option, float) and isinstance(expected_value, float)
            if option == expected_value or (is_float_pair and math.isclose(option, expected_value)):
                return index
        raise SettingError(f"{value!r} is not one of the options of {self.name!r}: {self}.")

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "options": to_jsonable(self.options)}

    def __str__(self) -> str:
        printed_options = self.options[:_MAX_PRINTED_OPTIONS]
        text = ", ".join(f"{option:g}" if isinstance(option, float) else repr(option) for option in printed_options)
        return f"{text}, ... ({self.size:,} in total)" if self.size > _MAX_PRINTED_OPTIONS else text


@dataclass(frozen=True)
class Range:
    """A numeric range that includes both bounds. Its coordinate is the value itself."""

    name: str
    low: float
    high: float
    is_log: bool = False
    is_integer: bool = False

    @classmethod
    def from_bounds(cls, name: str, low: Any, high: Any, is_log: bool, is_integer: bool) -> Range:
        low, high = parse_float(f"low of {name!r}", low), parse_float(f"high of {name!r}", high)
        if low > high:
            raise SettingError(f"The range of {name!r} is reversed: low is {low:g} and high is {high:g}. Swap them.")
        if is_log and low <= 0:
            raise SettingError(f"The range of {name!r} is on a log scale, so low must be above 0, not {low:g}.")
        if is_integer and math.ceil(low) > math.floor(high):
            raise SettingError(f"The range of {name!r} contains no integer between {low:g} and {high:g}. Widen it.")
        return cls(name, *((math.ceil(low), math.floor(high)) if is_integer else (low, high)), is_log, is_integer)

    @property
    def size(self) -> float:
        """The number of values, if enumerating them samples the range uniformly; otherwise infinity."""
        if self.low == self.high:
            return 1
        return self.high - self.low + 1 if self.is_integer and not self.is_log else math.inf

    def index_to_coordinate(self, index: int) -> float:
        return self.low + index

    def coordinate_to_index(self, coordinate: float) -> int:
        return int(coordinate - self.low)

    def fraction_to_coordinate(self, fraction: float) -> float:
        if self.is_integer:  # widened by half a step, or each bound would be sampled half as often as other values
            return min(
                self.high, max(self.low, round(self._interpolate_value(self.low - 0.5, self.high + 0.5, fraction)))
            )
        return self._round_value(self._interpolate_value(self.low, self.high, fraction))

    def coordinate_to_value(self, coordinate: float) -> float:
        return int(coordinate) if self.is_integer else float(coordinate)

    def value_to_coordinate(self, value: Any) -> float:
        number = parse_float(self.name, value)
        if not self.low <= number <= self.high or number != self.coordinate_to_value(number):
            raise SettingError(f"{value!r} is outside the range of {self.name!r}: {self}.")
        return self.coordinate_to_value(number)

    def to_grid(self, nb_samples: int) -> Choice:
        """Return ``nb_samples`` evenly spaced values, without duplicates."""
        nb_samples = parse_int(f"nb_samples of {self.name!r}", nb_samples, 1, MAX_OPTIONS)
        values = [
            self._interpolate_value(self.low, self.high, index / max(1, nb_samples - 1)) for index in range(nb_samples)
        ]
        return Choice(self.name, list(dict.fromkeys(map(round if self.is_integer else self._round_value, values))))

    def to_dimension(self, strategy: str, nb_samples: int | None) -> Dimension:
        """Return a grid if ``strategy`` needs one or ``nb_samples`` is given, and otherwise this range."""
        if nb_samples is None and strategy != "grid_search":
            return self
        return self.to_grid(DEFAULT_GRID_SAMPLES if nb_samples is None else nb_samples)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "low": self.low, "high": self.high, "log": self.is_log, "integer": self.is_integer}

    def _interpolate_value(self, low: float, high: float, fraction: float) -> float:
        return low * (high / low) ** fraction if self.is_log else low + (high - low) * fraction

    def _round_value(self, value: float) -> float:
        """Round ``value`` to 12 significant digits, which removes rounding errors that differ between libms."""
        if not self.is_log and abs(value) < (self.high - self.low) * 1e-12:
            value = 0.0
        return min(self.high, max(self.low, float(f"{value:.12g}")))

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}{', integers' * self.is_integer}{', log scale' * self.is_log}"


Dimension = Choice | Range


class Space:
    def __init__(self, dimensions: Sequence[Dimension]) -> None:
        parse_int("The number of tunable parameters", len(dimensions), maximum=MAX_PARAMETERS)
        self.dimensions = list(dimensions)

    @classmethod
    def from_json(cls, stored_dimensions: list[dict[str, Any]]) -> Space:
        return cls(list(map(_load_dimension, stored_dimensions)))

    def to_json(self) -> list[dict[str, Any]]:
        return [dimension.to_json() for dimension in self.dimensions]

    @property
    def size(self) -> float:
        sizes = [dimension.size for dimension in self.dimensions]
        return math.inf if math.inf in sizes else math.prod(sizes)

    @property
    def shape(self) -> dict[str, float]:
        return {dimension.name: dimension.size for dimension in self.dimensions}

    def point_to_params(self, point: Point) -> dict[str, Any]:
        return {
            dimension.name: dimension.coordinate_to_value(point[dimension.name])
            for dimension in self.dimensions
            if dimension.name in point
        }

    def params_to_point(self, params: Mapping[str, Any], label: str = "starting point") -> Point:
        """Convert ``params`` to a point. ``label`` names ``params`` in error messages."""
        sizes_by_name = self.shape
        if not isinstance(params, Mapping):
            raise SettingError(f"A {label} must map each tunable's name to a value; {params!r} does not.")
        for name in params.keys() - sizes_by_name:
            raise SettingError(
                f"A {label} contains {name!r}, which is not tunable. {format_suggestion(name, sizes_by_name)}"
            )
        for name in sizes_by_name - params.keys():
            raise SettingError(f"The {label} {dict(params)} needs a value for {name!r}.")
        return {dimension.name: dimension.value_to_coordinate(params[dimension.name]) for dimension in self.dimensions}


def _load_dimension(stored_dimension: dict[str, Any]) -> Dimension:
    if "options" in stored_dimension:
        return Choice(stored_dimension["name"], stored_dimension["options"])
    return Range(
        stored_dimension["name"],
        stored_dimension["low"],
        stored_dimension["high"],
        stored_dimension["log"],
        stored_dimension["integer"],
    )


def validate_strategy(strategy: Any) -> str:
    if strategy not in STRATEGIES:
        raise SettingError(f"There is no strategy {strategy!r}. {format_suggestion(strategy, STRATEGIES)}")
    return str(strategy)


def to_jsonable(value: Any) -> Any:
    """Return a JSON-compatible form of ``value`` for display. Trials receive the original value."""
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else str(value)
    if isinstance(value, type) or hasattr(value, "__qualname__"):
        return value.__qualname__
    if hasattr(value, "tolist") and type(converted_value := value.tolist()) is not type(value):
        return to_jsonable(converted_value)
    if isinstance(value, Mapping):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    return str(os.fspath(value) if isinstance(value, os.PathLike) else value)
