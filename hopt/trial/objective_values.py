"""Parses a trial's returned or reported objective values, and builds the attempt's outcome from the values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from hopt.protocol.attempt_spec import RankOutcome
from hopt.store.enums import AttemptEndCause, ErrorKind
from hopt.store.settings import SearchSettings


def parse_objective_values(value: Any, objective_count: int) -> list[float] | None:
    """Convert ``value`` (numbers, tensors or an array) to ``objective_count`` floats; None for any other ``value``."""
    if objective_count == 1 and type(value) is float:
        return [value]
    value = value.tolist() if hasattr(value, "tolist") else value
    items = value if isinstance(value, Sequence) and not isinstance(value, str | bytes) else [value]
    if len(items) != objective_count or any(isinstance(item, bool | str | bytes) for item in items):
        return None
    try:
        return [float(item.detach() if hasattr(item, "detach") else item) for item in items]
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def describe_expected_values(search: SearchSettings) -> str:
    return "a number" if len(search.directions) == 1 else f"{len(search.directions)} numbers"


def build_result_outcome(
    values: list[float] | None, search: SearchSettings, return_description: str = "nothing"
) -> RankOutcome:
    """Return rank 0's outcome for a program that ran to completion."""
    if values and not all(map(math.isfinite, values)):
        error = f"The trial's value is not a finite number: {', '.join(map(str, values))}."
        return RankOutcome(AttemptEndCause.RESULT, error=error, error_kind=ErrorKind.DIVERGED)
    if not values and search.strategy == "optuna":
        error = (
            f"The trial returned {return_description} and reported nothing, but Optuna needs "
            f"{describe_expected_values(search)}. Return or report the objective value."
        )
        return RankOutcome(AttemptEndCause.RESULT, error=error)
    return RankOutcome(AttemptEndCause.RESULT, values)
