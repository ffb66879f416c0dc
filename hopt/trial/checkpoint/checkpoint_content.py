"""The content of a checkpoint file: a dict that is written with ``torch.save``, or with pickle without torch."""

from __future__ import annotations

import pickle
import resource
import sys
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from hopt.trial.checkpoint import tracked_state
from hopt.trial.snapshot.array_kinds import get_address, is_tensor
from hopt.trial.snapshot.nodes import Snapshot
from hopt.util.host_resources import get_memory_limit_bytes

METADATA_KEY = "_hopt"  # its value is pickled to bytes, so that torch.load(weights_only=True) can read the checkpoint
EXTRAS_KEY = "_hopt_extras"
SNAPSHOT_KEY = "_hopt_snapshot"
_ZIP_SIGNATURE = b"PK"


def encode_snapshot(snapshot: Snapshot, entries: dict[str, Any]) -> dict[str, Any]:
    """Return the stored form of ``snapshot``. Memory that ``entries`` also refers to is written only once."""
    leaves: list[Any] = []
    tracked_state.map_leaves(entries, leaves.append)
    arrays = {
        (get_address(leaf), leaf.nbytes): leaf
        for leaf in leaves
        if type(leaf).__name__ == "ndarray" and leaf.flags.forc and not leaf.dtype.hasobject
    }
    # torch.save requires all tensors of one storage to have the same dtype.
    dtypes = {get_address(leaf.untyped_storage()): leaf.dtype for leaf in leaves if tracked_state.is_plain_tensor(leaf)}
    torch = sys.modules.get("torch")

    def encode_buffer(buffer: Any) -> Any:
        address = get_address(buffer)
        if not is_tensor(buffer):
            if not torch or (address, len(buffer)) in arrays:
                return arrays.get((address, len(buffer)), buffer)
            buffer = torch.from_numpy(buffer if buffer.flags.writeable else buffer.copy())
        return buffer.view(dtypes[address]) if address in dtypes else buffer

    graph = torch.frombuffer(bytearray(snapshot.graph), dtype=torch.uint8) if torch else snapshot.graph
    return {"graph": graph, "buffers": list(map(encode_buffer, snapshot.buffers))}


def decode_snapshot(stored_snapshot: dict[str, Any]) -> Snapshot:
    graph = stored_snapshot["graph"]
    return Snapshot(graph.numpy().tobytes() if is_tensor(graph) else graph, stored_snapshot["buffers"])


def write_content(content: dict[str, Any], file: BinaryIO) -> int:
    """Write ``content`` to ``file``, and return the CRC-32 of the bytes."""
    torch, writer = sys.modules.get("torch"), _ChecksumWriter(file)
    try:
        torch.save(content, writer) if torch else pickle.dump(content, writer, protocol=4)
    except RuntimeError as error:
        raise (writer.write_error or error) from None
    return writer.checksum


def read_content(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        if not file.peek().startswith(_ZIP_SIGNATURE):
            return pickle.load(file)
    import torch

    return torch.load(path, map_location="cpu", weights_only=False)


def fits_in_memory(size_bytes: int, trials_per_job: int) -> bool:
    """Whether a copy of ``size_bytes`` fits in the trial's memory."""
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    limit_bytes = get_memory_limit_bytes(trials_per_job)
    return size_bytes <= limit_bytes / 4 and peak_bytes + size_bytes <= limit_bytes * 3 / 4


class _ChecksumWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum = file, 0
        self.write_error: OSError | None = None  # stored because torch.save replaces the OSError with a RuntimeError

    def write(self, data: Any) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        try:
            return self._file.write(data)
        except OSError as error:
            self.write_error = error
            raise

    def flush(self) -> None:
        pass
