"""The checksum that detects changed data."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

create_hasher: Callable[[], Any]
try:
    from xxhash import xxh3_128 as create_hasher
except ImportError:  # a trial can run in a container that lacks hopt's dependencies
    create_hasher = hashlib.sha256


def compute_digest(chunks: Iterable[Any]) -> bytes:
    hasher = create_hasher()
    for chunk in chunks:
        hasher.update(chunk)
    return bytes(hasher.digest())
