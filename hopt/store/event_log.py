"""The ordered event log: event n is the file that one process succeeds in hard-linking to the name n.

Linking is atomic on every shared file system and never overwrites, so the log needs no lock. A name is never deleted,
because a process that has been suspended for a long time could otherwise link to it.
"""

from __future__ import annotations

import errno
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hopt.util.files import list_directory, make_temporary_path, open_synced_file, remove_file, write_file_atomically

Event = dict[str, Any]

SEGMENT_SIZE = 100  # the number of events that are compacted into one file
SHARD_SIZE = 1000  # the number of events in one directory
CORRUPT_EVENT_TYPE = "corrupt"  # substituted for an event that cannot be decoded; never stored
_CORRUPT_LINE = b"?"
_encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class EventLog:
    """Passes each event to ``apply_event``, once and in order, and appends events with optimistic concurrency."""

    def __init__(self, directory: Path, apply_event: Callable[[Event], None]) -> None:
        self._directory = str(directory)
        self._apply_event = apply_event
        self._segment_lines: list[bytes] = []
        self._initial_event_count: int | None = None
        self.event_count = 0

    def refresh(self) -> None:
        """Apply the events that have been written since the last call."""
        if self._initial_event_count is None:
            self._initial_event_count = self._find_last_event_index() + 1
        self._invalidate_nfs_cache()
        self._apply_new_events()

    def commit(self, build_event: Callable[[], Event | None]) -> Event | None:
        """Append the result of ``build_event``, which is called again whenever another process appends first."""
        self.refresh()
        temporary_path, written_event, line = "", None, b""
        try:
            while (event := build_event()) is not None:
                shard_directory = self._get_shard_directory()
                # An event does not contain its index, so a retry usually costs a link and no second fsync.
                if written_event != (shard_directory, event):
                    if temporary_path:
                        remove_file(temporary_path)
                    line = _encode_json({"time": round(time.time(), 6), **event}).encode()
                    temporary_path, written_event = self._write_temporary_file(line), (shard_directory, event)
                if self._link_event(temporary_path, line):
                    self._apply_lines([line])
                    if self.event_count % SEGMENT_SIZE == 0:
                        self._compact_segment()
                    return event
                self._apply_new_events()
            return None
        finally:
            if temporary_path:
                remove_file(temporary_path)

    def _write_temporary_file(self, line: bytes) -> str:
        if self.event_count % SHARD_SIZE == 0:
            os.makedirs(self._get_shard_directory(), exist_ok=True)
        temporary_path = make_temporary_path(self._get_shard_directory())
        with open_synced_file(temporary_path) as file:
            file.write(line + b"\n")
        return temporary_path

    def _link_event(self, temporary_path: str, line: bytes) -> bool:
        try:
            os.link(temporary_path, f"{self._get_shard_directory()}/{self.event_count}")
        except FileExistsError:
            if not (lines := self._read_next_lines()):
                self._invalidate_nfs_cache()
                return False
            if lines[0] == line:  # NFS retransmits a link request whose reply was lost, and gets EEXIST
                return True
            self._apply_lines(lines)
            return False
        return True

    def _apply_new_events(self) -> None:
        while lines := self._read_next_lines():
            self._apply_lines(lines)

    def _read_next_lines(self) -> list[bytes]:
        """Return the next event, or all remaining events of its segment if the segment has been compacted."""
        offset = self.event_count % SEGMENT_SIZE
        if offset == 0 and (lines := self._read_segment()):
            return lines
        content = _read_file(f"{self._get_shard_directory()}/{self.event_count}")
        if content:
            return [content.split(b"\n", 1)[0] or _CORRUPT_LINE]
        if content is None and self.event_count >= (self._initial_event_count or 0):
            return []
        self._invalidate_nfs_cache()
        return self._read_segment()[offset:] or [_CORRUPT_LINE]

    def _read_segment(self) -> list[bytes]:
        first_event_index = self.event_count - self.event_count % SEGMENT_SIZE
        content = _read_file(f"{self._get_shard_directory()}/{first_event_index}.segment")
        return [] if content is None else (content.split(b"\n") + [_CORRUPT_LINE] * SEGMENT_SIZE)[:SEGMENT_SIZE]

    def _apply_lines(self, lines: list[bytes]) -> None:
        for event in _decode_events(lines, self.event_count):
            self._apply_event(event)
        self._segment_lines = lines if self.event_count % SEGMENT_SIZE == 0 else self._segment_lines + lines
        self.event_count += len(lines)

    def _compact_segment(self) -> None:
        """Write the last segment as one file, then link its events' names to one empty file to free their inodes."""
        first_event_index = self.event_count - SEGMENT_SIZE
        shard_directory = f"{self._directory}/{first_event_index // SHARD_SIZE}"
        empty_path, link_path = make_temporary_path(shard_directory), make_temporary_path(shard_directory)
        with suppress(OSError):  # compaction is only an optimization
            write_file_atomically(f"{shard_directory}/{first_event_index}.segment", b"\n".join(self._segment_lines))
            open(empty_path, "xb").close()
            for event_index in range(first_event_index, self.event_count):
                os.link(empty_path, link_path)
                os.replace(link_path, f"{shard_directory}/{event_index}")
        for path in (empty_path, link_path):
            remove_file(path)

    def _get_shard_directory(self) -> str:
        return f"{self._directory}/{self.event_count // SHARD_SIZE}"

    def _invalidate_nfs_cache(self) -> None:
        """Open the shard directory, so that an NFS client drops negative lookups that it would cache for 30 seconds."""
        parent_directories = (self._directory,) if self.event_count % SHARD_SIZE == 0 else ()
        for directory in (*parent_directories, self._get_shard_directory()):
            with suppress(FileNotFoundError):
                os.close(os.open(directory, os.O_RDONLY))

    def _find_last_event_index(self) -> int:
        """Return the highest event index in use. A missing file at a lower index indicates corruption."""
        shard_index = max((int(name) for name in list_directory(self._directory) if name.isdigit()), default=0)
        file_names = list_directory(f"{self._directory}/{shard_index}")
        return max((int(name) for name in file_names if name.isdigit()), default=shard_index * SHARD_SIZE - 1)


def _read_file(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno == errno.ESTALE and not path.endswith(".segment"):
            return b""  # another NFS client compacted the segment during this read
        raise


def _decode_events(lines: list[bytes], first_event_index: int) -> list[Event]:
    with suppress(ValueError, TypeError, KeyError):
        events = json.loads(b"[" + b",".join(lines) + b"]")
        if len(events) == len(lines) and all(event["type"] for event in events):
            return events
    if len(lines) == 1:
        return [{"type": CORRUPT_EVENT_TYPE, "position": first_event_index}]
    return [event for offset, line in enumerate(lines) for event in _decode_events([line], first_event_index + offset)]
