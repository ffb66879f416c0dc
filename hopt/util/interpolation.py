"""Escaping of OmegaConf's ``${...}`` syntax, which shell code and parameter values may contain as plain text."""

from __future__ import annotations

import re
from typing import Any


def escape_interpolations(value: Any, except_pattern: str | None = None) -> Any:
    """Return ``value`` with each ``${`` in its strings escaped, unless the regex ``except_pattern`` follows it."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item, except_pattern) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item, except_pattern) for item in value]
    if not isinstance(value, str):
        return value
    lookahead = f"(?!{except_pattern})" if except_pattern else ""
    # OmegaConf halves the backslashes that directly precede "${", so those backslashes are doubled here.
    return re.sub(rf"(\\*)\$\{{{lookahead}", r"\1\1\\${", value)
