"""Checkpoint files: one for each rank, committed by a rename to a name that contains its checksum."""

from __future__ import annotations

import os
import pickle
import sys
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hopt.protocol.attempt_spec import RankOutcome
from hopt.store.enums import AttemptEndCause
from hopt.store.trial_directory import CheckpointFile, CheckpointKey
from hopt.trial.checkpoint import tracked_state
from hopt.trial.checkpoint.checkpoint_content import METADATA_KEY, fits_in_memory, read_content, write_content
from hopt.trial.checkpoint.rank_group import RankGroup
from hopt.trial.context import AttemptContext
from hopt.util.files import open_synced_file

_MIN_BACKGROUND_WRITE_BYTES = 1 << 20

Saver = Callable[[Path], None]
"""Writes files that belong to a checkpoint. The argument is a directory that is deleted with the checkpoint."""


class CheckpointIO:
    """Reads and writes one rank's checkpoint files. Every rank must call the methods in the same order."""

    def __init__(self, context: AttemptContext, rank_group: RankGroup) -> None:
        self._context, self._trial_directory, self._rank_group = context, context.trial_directory, rank_group
        self._sequence_number = 0
        self._writer_thread: threading.Thread | None = None
        self._written_key: CheckpointKey | None = None  # this rank's last save; None if that save failed
        self._committed_key: CheckpointKey | None = None  # the newest checkpoint known to exist on every rank
        self.resume_file = self._select_resume_file() if len(context.valid_attempts) > 1 else None

    def read_checkpoint(self) -> dict[str, Any]:
        """Read the checkpoint to resume from. The content is not cached, as restored objects may alias it."""
        assert self.resume_file
        content = read_content(self.resume_file.path)
        if self._rank_group.rank == 0:
            return content
        files, key = self._trial_directory.list_checkpoint_files(), self.resume_file.key
        rank_0_file = next(file for file in files if file.checksum and file.key == key and file.rank == 0)
        return tracked_state.resolve_shared_tensors(content, read_content(rank_0_file.path))

    def get_resume_directory(self, saver_name: str) -> Path:
        assert self.resume_file
        return self._get_saver_directory(self.resume_file.key, self.resume_file.is_final, saver_name)

    def save_checkpoint(
        self, content: dict[str, Any], savers: dict[str, Saver], is_final: bool, should_block: bool
    ) -> None:
        """Call ``savers``, and then write ``content``. A failure leaves the previous checkpoint intact."""
        self._remove_old_checkpoints()
        key = (self._context.spec.attempt_index, self._sequence_number)
        self._sequence_number += 1
        is_complete = True
        for name, saver in savers.items():
            is_complete &= self._try_write_checkpoint(saver, self._get_saver_directory(key, is_final, name))
        if self._rank_group.world_size > 1:
            digests = tracked_state.compute_tensor_digests(content) if self._rank_group.rank == 0 else None
            rank_results = self._rank_group.all_gather("a checkpoint", (is_complete, digests))
            is_complete = all(is_rank_complete for is_rank_complete, _ in rank_results)
            if self._rank_group.rank:
                content = tracked_state.replace_shared_tensors(content, rank_0_digests=rank_results[0][1])
        if not is_complete:
            return
        if should_block or not self._should_write_in_background(content):
            self._write_file(content, key, is_final)
        else:
            self._writer_thread = threading.Thread(
                target=self._write_file, args=(tracked_state.copy_to_cpu(content), key, is_final), daemon=True
            )
            self._writer_thread.start()
        if is_final:
            self._remove_old_checkpoints()
            if self._committed_key == key:
                self._trial_directory.remove_replay_files(self._rank_group.rank)

    def wait_for_write(self) -> None:
        if self._writer_thread:
            self._writer_thread.join()
            self._writer_thread = None

    def _get_saver_directory(self, key: CheckpointKey, is_final: bool, saver_name: str) -> Path:
        return Path(f"{self._trial_directory.get_checkpoint_stem(key, is_final)}.{saver_name}.d")

    def _remove_old_checkpoints(self) -> None:
        """Remove all checkpoints but the newest that every rank has written, so that at most two ever exist."""
        self.wait_for_write()
        if not self._sequence_number and not self.resume_file:
            return
        if all(self._rank_group.all_gather("a checkpoint", self._written_key is not None)):
            self._committed_key = self._written_key
        self._written_key = None
        if self._rank_group.rank == 0:
            # A later attempt's files are kept: this attempt may have been superseded without being notified.
            next_key = (self._context.spec.attempt_index, self._sequence_number)
            files = self._trial_directory.list_checkpoint_files()
            self._trial_directory.remove_checkpoints(
                file for file in files if file.key < next_key and file.key != self._committed_key
            )

    def _write_file(self, content: dict[str, Any], key: CheckpointKey, is_final: bool) -> None:
        stem = self._trial_directory.get_checkpoint_stem(key, is_final, self._rank_group.rank)

        def write_and_commit(temporary_path: Path) -> None:
            with open_synced_file(temporary_path) as file:
                checksum = write_content(content, file)
            os.replace(temporary_path, f"{stem}.{checksum:08x}.{'pt' if 'torch' in sys.modules else 'pkl'}")

        is_in_background = threading.current_thread() is self._writer_thread
        if self._try_write_checkpoint(write_and_commit, Path(f"{stem}.partial"), is_in_background):
            self._written_key = key

    def _try_write_checkpoint(
        self, write_function: Callable[[Path], None], path: Path, is_in_background: bool = False
    ) -> bool:
        """Return whether ``write_function(path)`` succeeded. An ``OSError`` or any background error only warns."""
        try:
            write_function(path)
        except Exception as error:
            if not isinstance(error, OSError) and not is_in_background:
                raise
            self._context.runner_client.send_warning(
                "save", f"A checkpoint could not be saved, so the previous checkpoint is kept: {error}"
            )
            return False
        return True

    def _should_write_in_background(self, content: dict[str, Any]) -> bool:
        """Whether ``content`` is large enough to benefit, and small enough for a copy to fit in memory."""
        size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tracked_state.find_tensors(content))
        return size_bytes >= _MIN_BACKGROUND_WRITE_BYTES and fits_in_memory(
            size_bytes, self._context.settings.trials_per_job
        )

    def _select_resume_file(self) -> CheckpointFile | None:
        """Return this rank's file of the newest checkpoint that is valid on every rank."""
        spec, client, rank_group = self._context.spec, self._context.runner_client, self._rank_group
        files = _list_committed_files(self._context)
        rank_files = {file.key: file for file in files if file.rank == rank_group.rank}
        checkpoint_keys = rank_group.all_gather(
            "resuming", [file.key for file in files if file.rank == 0 and not file.is_final]
        )[0]
        for key in checkpoint_keys:
            if all(rank_group.all_gather("resuming", key in rank_files and _has_valid_checksum(rank_files[key]))):
                self._committed_key = key
                break
        if checkpoint_keys and self._committed_key != checkpoint_keys[0]:
            recovery_description = (
                "resumes from the previous checkpoint" if self._committed_key else "restarts from the beginning"
            )
            client.send_warning(
                f"damaged {spec.trial_number}",
                f"The newest checkpoint is corrupt, so the trial {recovery_description}.",
            )
        elif not checkpoint_keys and spec.is_checkpoint_expected:
            client.send_warning("purged", "The checkpoint was deleted, so the trial restarts from the beginning.")
        return rank_files[self._committed_key] if self._committed_key else None


def encode_outcome(outcome: RankOutcome) -> dict[str, Any]:
    """Return a successful ``outcome`` in the stored format of a final checkpoint."""
    return {"cause": outcome.cause.value, "values": outcome.values}


def load_final_outcome(context: AttemptContext) -> RankOutcome | None:
    """Return the result of an earlier attempt that wrote its final checkpoint, and whose worker was then lost."""
    if len(context.valid_attempts) == 1:
        return None
    final_files = [file for file in _list_committed_files(context) if file.is_final]
    for file in final_files:
        if file.rank == 0 and _has_valid_checksum(file):
            try:
                metadata = pickle.loads(read_content(file.path)[METADATA_KEY])
            except (AttributeError, ImportError):  # the checkpoint refers to a class of the script, which has not run
                return None
            if sum(final_file.key == file.key for final_file in final_files) == metadata["world_size"]:
                return RankOutcome(AttemptEndCause(metadata["outcome"]["cause"]), metadata["outcome"].get("values"))
    return None


def _list_committed_files(context: AttemptContext) -> list[CheckpointFile]:
    files = context.trial_directory.list_checkpoint_files()
    return [file for file in files if file.checksum and file.key[0] in context.valid_attempts]


def _has_valid_checksum(file: CheckpointFile) -> bool:
    checksum = 0
    with open(file.path, "rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}" == file.checksum
