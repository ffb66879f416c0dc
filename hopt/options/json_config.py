"""Reads the file of a ``json_config`` argument."""

from __future__ import annotations

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from hopt.errors import SettingError

MAX_JSON_BYTES = 16 * 2**20


def read_json_config(path: Any) -> dict[str, Any]:
    try:
        if os.path.getsize(path) > MAX_JSON_BYTES:
            raise ValueError(f"the file is larger than {MAX_JSON_BYTES >> 20} MB")
        config = json.loads(Path(path).read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError(f"The JSON config {path} cannot be read: {error}. Fix the file, or pass another.") from None
    if not isinstance(config, dict):
        raise SettingError(f'The JSON config {path} must contain one object, such as {{"lr": 0.1}}.')
    return config


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values_by_key := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is repeated")
    return values_by_key
