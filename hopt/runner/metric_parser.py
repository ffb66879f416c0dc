"""Parses metrics from a command's output."""

from __future__ import annotations

import json
import math
import re
from contextlib import suppress

from hopt.errors import HoptError

_NUMBER_PATTERN = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?|nan|inf(?:inity)?)|null|none"
_ANSI_ESCAPE_PATTERN = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_STEP_NAMES = ("epoch", "step")


class MetricParser:
    """Parses ``name=0.12``, ``name: 0.12`` and JSON, with the epoch or the step on the same line."""

    def __init__(self, metric_names: list[str]) -> None:
        self._metric_names = metric_names
        self._metric_patterns = {name: _compile_pattern(name) for name in metric_names}
        self._step_patterns = [_compile_pattern(name, re.IGNORECASE) for name in _STEP_NAMES]
        self._pending_values: dict[str, float] = {}

    def parse_line(self, line: str) -> tuple[list[float], float | None] | None:
        """Return the values and the step once every metric has been parsed, in ``line`` or in earlier lines."""
        if not any(name in line or json.dumps(name) in line for name in self._metric_names):
            return None
        line = _ANSI_ESCAPE_PATTERN.sub("", line).replace("\N{MINUS SIGN}", "-")
        line = _remove_nested_fields(line, self._metric_names)
        for name, pattern in self._metric_patterns.items():
            for number, trailing_comma in pattern.findall(line):
                if trailing_comma and number.lstrip("+-").isdigit():
                    raise HoptError(f"The comma in {line.strip()[:100]!r} is ambiguous. Print {name} as 1234.5.")
                self._pending_values[name] = _parse_number(number)
        if len(self._pending_values) < len(self._metric_names):
            return None
        values, self._pending_values = [self._pending_values[name] for name in self._metric_names], {}
        steps = (_parse_number(match[1]) for pattern in self._step_patterns if (match := pattern.search(line)))
        return values, next(filter(math.isfinite, steps), None)


def _remove_nested_fields(line: str, metric_names: list[str]) -> str:
    """If ``line`` is a JSON object with a metric, remove its nested containers, which may use the same names."""
    with suppress(ValueError, RecursionError):
        if line.lstrip().startswith("{") and (record := json.loads(line)).keys() & metric_names:
            scalar_fields = {key: value for key, value in record.items() if not isinstance(value, dict | list)}
            return json.dumps(scalar_fields, ensure_ascii=False)
    return line


def _compile_pattern(name: str, flags: int = 0) -> re.Pattern[str]:
    # The name and the number must be complete tokens: loss matches neither val_loss nor train/loss, nor 12 in 12ms.
    assignment = r"""["']?\s*[=:]\s*(?:["']|\w*\.?(?:tensor|float\d\d)\()?"""
    return re.compile(rf"(?<![\w./-]){re.escape(name)}{assignment}((?i:{_NUMBER_PATTERN}))(?!\w|\.\d)(,\d)?", flags)


def _parse_number(text: str) -> float:
    """Parse ``text`` as a float. JSON writers print NaN as null, and Fortran prints D for the exponent."""
    return math.nan if text.lower() in ("null", "none") else float(text.lower().replace("d", "e"))
