"""Parsers for user-supplied values. Each raises a ``SettingError`` that contains ``name``, the setting's name."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from numbers import Real
from typing import Any

from hopt.errors import SettingError

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match for ``name``, or else lists ``valid_names``."""
    import difflib

    valid_names = sorted(valid_names)
    matches = difflib.get_close_matches(str(name), valid_names, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(valid_names) or '(none)'}."


def parse_float(name: str, value: Any, minimum: float = -math.inf) -> float:
    """Return ``value`` as a finite float. Numeric strings are accepted, as argparse arguments default to ``str``."""
    try:
        number = float(value) if isinstance(value, Real | str) and not isinstance(value, bool) else math.nan
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or number < minimum:
        bound_text = f" of at least {minimum:g}" if math.isfinite(minimum) else ""
        raise SettingError(f"{name} must be a number{bound_text}, not {value!r}.")
    return number


def parse_int(name: str, value: Any, minimum: int = 0, maximum: int | None = None) -> int:
    number = parse_float(name, value, minimum)
    if not number.is_integer():
        raise SettingError(f"{name} must be an integer, not {value!r}.")
    if maximum is not None and number > maximum:
        raise SettingError(f"{name} is {int(number):,}, but hopt's limit is {maximum:,}. Use a lower value.")
    return value if isinstance(value, int) else int(number)


def parse_bool(name: str, value: Any) -> bool:
    """Return ``value`` as a bool; None is False."""
    if value is not None and str(value).lower() not in _BOOLEANS:
        raise SettingError(f"{name} must be true or false, not {value!r}.")
    return value is not None and _BOOLEANS[str(value).lower()]


def parse_string_list(name: str, value: Any) -> list[str]:
    """Return ``value`` (a scalar, a sequence or None) as a list of strings."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, dict | list) for item in items):
        raise SettingError(
            f"{name} must be a list of strings, not {value!r:.80}. In YAML, put quotes around a line that "
            "contains ': '."
        )
    return [os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items if item is not None]


def parse_mapping(name: str, value: Any, valid_keys: Iterable[str] | None = None) -> dict[str, Any]:
    """Return ``value`` (a mapping or None) as a dict with string keys, restricted to ``valid_keys`` if given."""
    if not isinstance(value, dict | None):
        raise SettingError(f"{name} must be a mapping of `key: value` lines, not {value!r:.60}.")
    for key in value or ():
        if valid_keys is not None and key not in valid_keys:
            raise SettingError(f"{name} has no key {key!r}. {format_suggestion(key, valid_keys)}")
    return {str(key): item for key, item in (value or {}).items()}


def parse_existing_path(name: str, path: str) -> str:
    """Return the absolute form of ``path``, which must exist."""
    if not os.path.exists(absolute_path := os.path.abspath(os.path.expanduser(path))):
        raise SettingError(f"{name} refers to {path}, which does not exist.")
    return absolute_path


def validate_single_line(name: str, value: object) -> str:
    """Return ``value`` as a string that cannot terminate the sbatch directive or mail header that contains it."""
    text = str(value)
    if re.search(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]", text):
        raise SettingError(f"{name} contains a line break or a control character: {text!r}. Write it on one line.")
    return text
