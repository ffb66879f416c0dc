"""Saves and restores the hash table of a set, which determines its iteration order now and after later insertions.

The table depends on the set's history of insertions and deletions, so no sequence of method calls reproduces it.
"""

from __future__ import annotations

import ctypes
import marshal
import sys
from array import array
from typing import Any

from hopt.trial.snapshot.digests import compute_digest

_SMALL_TABLE_SIZE = 8
_DELETED_HASH = -1


class _SetFields(ctypes.Structure):
    """CPython's ``PySetObject`` after the object header. Each table entry is a key's address and its hash."""

    _fields_ = (
        *((name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")),
        ("small_table", ctypes.c_ssize_t * (2 * _SMALL_TABLE_SIZE)),
    )


_IS_LAYOUT_KNOWN = (
    sys.implementation.name == "cpython"
    and ctypes.sizeof(ctypes.c_ssize_t) == array("q").itemsize
    and set.__basicsize__ == object.__basicsize__ + ctypes.sizeof(_SetFields) + ctypes.sizeof(ctypes.c_void_p)
    and hasattr(ctypes.pythonapi, "_PySet_Dummy")
)


def describe_table(value: set[Any]) -> bytes | None:
    fields = _SetFields.from_address(id(value) + object.__basicsize__)
    if not (_IS_LAYOUT_KNOWN and fields.fill):
        return None
    entries = array("q", ctypes.string_at(fields.table, 16 * (fields.mask + 1)))
    hashes_by_slot = {slot: entries[2 * slot + 1] for slot, address in enumerate(entries[::2]) if address}
    member_slots = [slot for slot, key_hash in hashes_by_slot.items() if key_hash != _DELETED_HASH]
    deleted_slots = [slot for slot, key_hash in hashes_by_slot.items() if key_hash == _DELETED_HASH]
    hashes_digest = compute_digest([array("q", map(hashes_by_slot.__getitem__, member_slots))])
    return marshal.dumps((fields.mask, fields.finger, member_slots, deleted_slots, hashes_digest), 2)


def restore_table(value: set[Any], members: list[Any], description: bytes | None) -> None:
    """Rearrange ``value``, which contains exactly ``members``, unless their hashes differ from the described ones."""
    if not (_IS_LAYOUT_KNOWN and description) or len(members) != set.__len__(value):
        return
    mask, finger, member_slots, deleted_slots, hashes_digest = marshal.loads(description)
    hashes = array("q", map(hash, members))
    if compute_digest([hashes]) != hashes_digest:  # for example, the hashes are addresses
        return
    entries = array("q", bytes(16 * (mask + 1)))
    for slot, member, key_hash in zip(member_slots, members, hashes, strict=True):
        entries[2 * slot], entries[2 * slot + 1] = id(member), key_hash
    for slot in deleted_slots:
        entries[2 * slot] = ctypes.c_ssize_t.in_dll(ctypes.pythonapi, "_PySet_Dummy").value
        entries[2 * slot + 1] = _DELETED_HASH
    fields = _SetFields.from_address(id(value) + object.__basicsize__)
    allocate_memory = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_size_t)(("PyMem_Malloc", ctypes.pythonapi))
    free_memory = ctypes.PYFUNCTYPE(None, ctypes.c_ssize_t)(("PyMem_Free", ctypes.pythonapi))
    old_table, small_table = fields.table, ctypes.addressof(fields.small_table)
    if not (table := small_table if mask < _SMALL_TABLE_SIZE else allocate_memory(16 * (mask + 1))):
        raise MemoryError
    ctypes.memmove(table, entries.buffer_info()[0], 16 * (mask + 1))
    # The garbage collector reads these fields, but these statements cannot start a collection.
    fields.table = table
    fields.mask = mask
    fields.fill = len(members) + len(deleted_slots)
    fields.finger = finger
    if old_table != small_table:
        free_memory(old_table)
