"""Decides at each safe point whether to save or pause, assembles checkpoints, and restores state on resume."""

from __future__ import annotations

import math
import pickle
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hopt.protocol.attempt_spec import RankOutcome
from hopt.store.enums import Capability, StopReason
from hopt.trial.checkpoint import cuda_state, model_weights
from hopt.trial.checkpoint.checkpoint_content import METADATA_KEY, SNAPSHOT_KEY, decode_snapshot, encode_snapshot
from hopt.trial.checkpoint.checkpoint_io import CheckpointIO, Saver, encode_outcome
from hopt.trial.checkpoint.file_protection import FileProtection
from hopt.trial.checkpoint.named_objects import NamedObjects
from hopt.trial.checkpoint.pause_policy import PauseAction, PausePolicy
from hopt.trial.checkpoint.program_state import ProgramState
from hopt.trial.checkpoint.rank_group import RankGroup
from hopt.trial.checkpoint.rng_state import RngStateManager, is_rng
from hopt.trial.checkpoint.unrestorable_state import UnrestorableState, get_variable_name
from hopt.trial.context import AttemptContext
from hopt.trial.reporter import Reporter
from hopt.trial.runner_client import select_stop_reason
from hopt.trial.snapshot.graph_capture import GraphCapture
from hopt.trial.snapshot.nodes import Snapshot

CheckpointMetadata = dict[str, Any]
"""hopt's part of a checkpoint. Its keys are part of the stored format."""

# These stop reasons are deferred until after the attempt's first step, so that every allocation makes progress.
_DEFERRABLE_REASONS = (StopReason.WALLTIME, StopReason.SCALE)
# The job ends after these stop reasons whether or not the trial pauses.
_JOB_END_REASONS = (StopReason.WALLTIME, StopReason.PREEMPTION, StopReason.SIGNAL)
_SHARDS_NAME = "shards"
_MAX_LISTED_VARIABLES = 20
UNRESTORABLE_KEY = "unrestorable"  # only the metadata of a checkpoint with a snapshot has this key
_NO_PAUSE_WARNING = (
    "A checkpoint cannot restore {}, so early stopping stops low-ranked trials permanently instead of pausing them. "
    "If no result depends on such a variable, pass its name to trial.exclude_from_checkpoint."
)


class LoopCheckpoint(NamedTuple):
    """The parts of a checkpoint at a resumable loop's safe point."""

    capture: GraphCapture
    metadata: CheckpointMetadata
    unrestorable_states: list[UnrestorableState]
    write_replay_files: Callable[[], None]


class Checkpointer:
    def __init__(
        self, context: AttemptContext, get_reporter: Callable[[], Reporter], file_protection: FileProtection
    ) -> None:
        self._context, self._client, self._get_reporter = context, context.runner_client, get_reporter
        self.rng_manager, self.file_protection = RngStateManager(), file_protection
        self.program_state = ProgramState(is_resumed=len(context.valid_attempts) > 1)
        self.named_objects = NamedObjects()
        self._savers: dict[str, Saver] = {}
        self._save_function: Callable[[], None] | None = None
        self._get_extra_metadata: Callable[[], CheckpointMetadata | None] | None = None
        self._loaded_metadata: CheckpointMetadata | None = None
        self._has_completed_step = False  # refers to this attempt only
        self._has_unsaved_progress = False
        self._has_peer_ranks = False
        self._has_managed_state = self._has_loops = False
        self._interval_s = context.settings.checkpoint_interval_s or math.inf
        self._pause_policy = PausePolicy(self._interval_s)
        self._last_safe_point_at = time.monotonic()
        self._next_save_at = self._last_safe_point_at + self._interval_s
        self._longest_step_s = self._save_duration_s = 0.0

    @cached_property
    def rank_group(self) -> RankGroup:
        return RankGroup(self._context.spec, *self._context.rank_and_world_size)

    @cached_property
    def _checkpoint_io(self) -> CheckpointIO:
        return CheckpointIO(self._context, self.rank_group)

    @property
    def has_managed_state(self) -> bool:
        return self._has_managed_state

    @property
    def has_savers(self) -> bool:
        return bool(self._savers)

    @property
    def has_completed_step(self) -> bool:
        return self._has_completed_step

    # Checkpoint content

    def track_objects(self, objects: dict[str, Any], is_inside_loop: bool) -> None:
        self.register_managed_state()
        for name, value in objects.items():
            if is_rng(value):
                self.rng_manager.register_rngs({f"tracked {name}": value})  # checkpoints store this name
            else:
                self.named_objects.track_object(name, value)
            self.program_state.add_tracked_object(name, self.named_objects.count_call(name, is_inside_loop), value)
        self._client.declare_capability(Capability.TRACKS_STATE)
        if (metadata := self.load_metadata()) and not self._has_completed_step:
            # Another phase may track another object under the same name. The paused loop repeats the restore.
            with suppress(*((Exception,) if metadata["loops"] or UNRESTORABLE_KEY in metadata else ())):
                if names := self.named_objects.select_saved_names(objects, metadata):
                    self.named_objects.restore_objects(names, self._checkpoint_io.read_checkpoint(), metadata)

    def register_managed_state(self) -> None:
        """Record that hopt or a framework integration saves the trial's state, and not the user's code."""
        self._has_managed_state = True

    def register_loops(self) -> None:
        self._has_loops = self._has_managed_state = True

    def declare_partial_checkpoints(self, metadata_key: str, description: str) -> None:
        """Record that the checkpoints with ``metadata_key`` lack the state that ``description`` names."""
        self._client.refuse_rung_pauses()
        if metadata_key in self.load_metadata():
            self._client.send_unrestored_variables([description])

    def register_saver(self, name: str, saver: Saver) -> None:
        """Call ``saver`` to write a directory in every checkpoint, for frameworks with their own checkpoint format."""
        self._savers[name] = saver

    def register_save_function(self, function: Callable[[], None]) -> None:
        """Register ``function``, test-tube's save function, to be called before every non-final checkpoint."""
        self._save_function = function

    def register_metadata_provider(self, get_metadata: Callable[[], CheckpointMetadata | None]) -> None:
        """Add the result of ``get_metadata`` to every non-final checkpoint. A result of None skips the checkpoint."""
        self._get_extra_metadata = get_metadata

    # Resuming

    def load_metadata(self) -> CheckpointMetadata:
        """Return the metadata of the checkpoint that this attempt resumes from; empty if there is none."""
        if self._loaded_metadata is None:
            metadata = (
                pickle.loads(self._checkpoint_io.read_checkpoint()[METADATA_KEY])
                if self._checkpoint_io.resume_file
                else {}
            )
            if metadata:
                self._get_reporter().restore_state(metadata["reports"])
                cuda_state.has_dropout_rnn |= metadata.get("has_dropout_rnn", False)
            self._loaded_metadata = metadata
        return self._loaded_metadata

    def is_saved_by_function(self) -> bool:
        """Whether the save function completed for the checkpoint that this attempt resumes from."""
        return bool(self.load_metadata().get("by_callback"))

    def get_saver_directory(self, name: str) -> Path:
        """Return the directory that the saver ``name`` wrote for the checkpoint that this attempt resumes from."""
        return self._checkpoint_io.get_resume_directory(name)

    def load_snapshot(self) -> Snapshot:
        return decode_snapshot(self._checkpoint_io.read_checkpoint()[SNAPSHOT_KEY])

    def restore_tracked_objects(self) -> None:
        """Restore a checkpoint that has no snapshot."""
        self.named_objects.restore_objects(None, self._checkpoint_io.read_checkpoint(), self.load_metadata())
        self.named_objects.load_shards(self.get_saver_directory(_SHARDS_NAME))

    def finish_replay(self, unrestored_paths: list[str]) -> None:
        """Continue training from the restored state, which lacks ``unrestored_paths``."""
        metadata = self.load_metadata()
        if UNRESTORABLE_KEY in metadata:
            self.named_objects.load_own_states(self._checkpoint_io.read_checkpoint)
        self._get_reporter().restore_state(metadata["reports"])
        self.program_state.finish_replay()
        self.report_unrestored_paths(unrestored_paths)
        self.reset_step_timer()

    def report_unrestored_paths(self, paths: list[str]) -> None:
        if paths:
            print(f"hopt: The trial has resumed without restoring {_format_paths(paths)}.", flush=True)
            names = list(dict.fromkeys(map(get_variable_name, paths)))
            self._client.send_unrestored_variables(names[:_MAX_LISTED_VARIABLES])
            self._client.refuse_rung_pauses()

    # Safe points

    def enable_pausing(self) -> None:
        """Make subsequent stop requests take effect at the next safe point."""
        self._has_peer_ranks = self.rank_group.world_size > 1
        self._client.is_pausable = True
        self._client.declare_capability(Capability.SAVES_CHECKPOINTS)
        if not self._context.is_main_process:
            self._client.install_signal_handlers()

    def complete_step(self) -> None:
        self._has_completed_step = self._has_unsaved_progress = True

    def reset_step_timer(self) -> None:
        self._last_safe_point_at = time.monotonic()

    def is_decision_due(self) -> bool:
        """Whether this safe point may have to save or pause; always True with several ranks. This is a hot path."""
        if cuda_state.has_dropout_rnn:  # reset at every safe point, so that results do not depend on where pauses occur
            cuda_state.reset_cudnn_dropout()
        now, client = time.monotonic(), self._client
        if self._has_completed_step and now - self._last_safe_point_at > self._longest_step_s:
            self._longest_step_s = now - self._last_safe_point_at
        self._last_safe_point_at = now
        return bool(
            self._has_peer_ranks
            or client.stop_reason
            or client.is_save_requested
            or now >= self._next_save_at
            or self._is_deadline_near(now)
        )

    def checkpoint_if_due(self, get_position: Callable[[], CheckpointMetadata], is_saving_allowed: bool = True) -> None:
        """Run a safe point if one is due. Without ``is_saving_allowed``, the trial may pause but does not save."""
        self._has_unsaved_progress &= is_saving_allowed
        if self.is_decision_due():
            self.run_safe_point(get_position)

    def run_safe_point(self, get_position: Callable[[], CheckpointMetadata] = dict) -> None:
        self.apply_decision(*self.synchronize_decision(), get_position)

    def run_loop_safe_point(
        self, prepare_checkpoint: Callable[[], AbstractContextManager[LoopCheckpoint]], depth: int
    ) -> None:
        """Run a safe point of the loop at ``depth``. A save with unrestorable state is deferred if possible."""
        reason, should_save = self.synchronize_decision()
        action = self._save_loop_state(prepare_checkpoint, depth, reason) if should_save else PauseAction.SAVE
        if action is PauseAction.REFUSE:
            self._get_reporter().request_rung_decision()
            self.run_loop_safe_point(prepare_checkpoint, depth)
        elif action is PauseAction.SAVE:
            self.apply_decision(reason, should_save=False)

    def _save_loop_state(
        self,
        prepare_checkpoint: Callable[[], AbstractContextManager[LoopCheckpoint]],
        depth: int,
        reason: StopReason | None,
    ) -> PauseAction:
        policy, started_at = self._pause_policy, time.monotonic()
        urgent_reason = self._client.forced_stop_reason or reason
        is_overdue = policy.is_overdue(urgent_reason, self._longest_step_s, self._get_slack_s(started_at))
        votes = self.rank_group.all_gather("a checkpoint", (is_overdue, policy.should_retry(depth)))
        is_overdue, should_retry = map(any, zip(*votes, strict=True))
        if not (is_overdue or should_retry):
            return PauseAction.DEFER
        if self._save_function:
            self._save_function()
        self.wait_for_write()
        entries = self.named_objects.get_entries()  # before the capture, because state_dict methods may change state
        with prepare_checkpoint() as checkpoint:
            rank_states = self.rank_group.all_gather("a checkpoint", checkpoint.unrestorable_states)
            states = list(dict.fromkeys(state for states in rank_states for state in states))
            paths = [state.path for state in states if state.graph_version is None]
            action = policy.choose_action(reason, states, depth, is_overdue, time.monotonic() - started_at)
            if action is PauseAction.SAVE:
                capture = checkpoint.capture
                for name, model in model_weights.find_trained_models(capture).items():
                    entries.setdefault(name, model_weights.get_changed_weights(capture, model))
                entries[SNAPSHOT_KEY] = encode_snapshot(capture.build_snapshot(), entries)
        if action is PauseAction.SAVE:
            self._client.is_save_requested = False
            metadata = self._build_metadata(
                self._gather_extra_metadata() or {}, {**checkpoint.metadata, UNRESTORABLE_KEY: paths}
            )
            self._save_checkpoint(
                entries, metadata, {"loop ends": lambda _: checkpoint.write_replay_files()}, bool(reason)
            )
            self._record_save_time(started_at)
            policy.reset_deferral()
        elif action is PauseAction.REFUSE:
            self._client.refuse_rung_pauses()
            self._client.send_warning("unrestorable", _NO_PAUSE_WARNING.format(_format_paths(paths)))
        self.reset_step_timer()
        return action

    def synchronize_decision(self) -> tuple[StopReason | None, bool]:
        """Return the stop reason (or None) and the save flag that all ranks apply at this safe point."""
        now, client = time.monotonic(), self._client
        reason = select_stop_reason(client.stop_reason, StopReason.WALLTIME if self._is_deadline_near(now) else None)
        is_save_due = client.is_save_requested or now >= self._next_save_at
        reasons, save_flags = zip(*self.rank_group.all_gather("a safe point", (reason, is_save_due)), strict=True)
        reason = select_stop_reason(*reasons)
        if reason in _DEFERRABLE_REASONS and not self._has_completed_step:
            reason = None
        should_save = self._has_unsaved_progress and (reason is not StopReason.STOP if reason else any(save_flags))
        return reason, should_save

    def apply_decision(
        self, stop_reason: StopReason | None, should_save: bool, get_position: Callable[[], CheckpointMetadata] = dict
    ) -> None:
        """Save if ``should_save``, and then raise ``TrialInterrupted`` if there is a ``stop_reason``."""
        is_skipped = should_save and not self._save_progress(get_position, should_block=bool(stop_reason))
        if is_skipped and stop_reason in _JOB_END_REASONS:
            return  # a pause would save nothing, and the trial may still finish before its job ends
        if stop_reason:
            self.wait_for_write()
            self.rank_group.all_gather("a pause", None)  # no rank may exit while another is still saving
            raise self._client.end_attempt(stop_reason)

    def save_and_pause(self) -> None:
        self._has_unsaved_progress = True
        self.apply_decision(StopReason.WALLTIME, should_save=True)

    def save_final_checkpoint(self, outcome: RankOutcome) -> None:
        """Save the final checkpoint with ``outcome``, so that a finished trial is never run again."""
        self._save_function = None
        if not (self.named_objects.has_tracked_objects or self._savers or self._has_loops):
            return
        if not any(self.rank_group.all_gather("the end of the trial", outcome.error is not None)):
            cuda_state.synchronize_devices()
            metadata = {"outcome": encode_outcome(outcome), "world_size": self.rank_group.world_size}
            self._save_checkpoint(
                self.named_objects.get_final_entries(), metadata, self._list_savers(), True, is_final=True
            )

    def wait_for_write(self) -> None:
        """Block until this rank's last checkpoint is on disk."""
        self._checkpoint_io.wait_for_write()

    def _is_deadline_near(self, now: float) -> bool:
        """Whether another step and a save might not finish before the job's time limit."""
        return self._get_slack_s(now) <= 0

    def _get_slack_s(self, now: float) -> float:
        return self._client.deadline - now - 1.1 * self._longest_step_s - self._save_duration_s

    def _save_progress(self, get_position: Callable[[], CheckpointMetadata], should_block: bool) -> bool:
        """Save a checkpoint to resume from. Return False if the metadata provider of any rank skipped it."""
        started_at = time.monotonic()
        self._client.is_save_requested = False
        cuda_state.synchronize_devices()
        extra_metadata = self._gather_extra_metadata()
        if extra_metadata is not None:
            if self._save_function:
                self._save_function()
            metadata = self._build_metadata(extra_metadata, get_position())
            self._save_checkpoint(self.named_objects.get_entries(), metadata, self._list_savers(), should_block)
        self._record_save_time(started_at)
        return extra_metadata is not None

    def _record_save_time(self, started_at: float) -> None:
        now = self._last_safe_point_at = time.monotonic()
        self._save_duration_s, self._next_save_at = now - started_at, now + self._interval_s

    def _build_metadata(self, extra_metadata: CheckpointMetadata, position: CheckpointMetadata) -> CheckpointMetadata:
        flags = {"loops": None, "by_callback": bool(self._save_function), "has_dropout_rnn": cuda_state.has_dropout_rnn}
        return {**flags, **self.named_objects.get_metadata(), **extra_metadata, **position}

    def _list_savers(self) -> dict[str, Saver]:
        named_objects = self.named_objects
        return self._savers | ({_SHARDS_NAME: named_objects.save_shards} if named_objects.has_sharded_objects else {})

    def _gather_extra_metadata(self) -> CheckpointMetadata | None:
        if not self._get_extra_metadata:
            return {}
        metadata = self._get_extra_metadata()
        return metadata if all(self.rank_group.all_gather("a checkpoint method", metadata is not None)) else None

    def _save_checkpoint(
        self,
        entries: dict[str, Any],
        metadata: CheckpointMetadata,
        savers: dict[str, Saver],
        should_block: bool,
        is_final: bool = False,
    ) -> None:
        pickled_metadata = pickle.dumps({**metadata, "reports": self._get_reporter().get_state()}, protocol=4)
        with suppress(OSError):
            sys.stdout.flush()
        self._checkpoint_io.save_checkpoint({**entries, METADATA_KEY: pickled_metadata}, savers, is_final, should_block)
        self._has_unsaved_progress = False


def _format_paths(paths: list[str]) -> str:
    return ", ".join(paths[:5]) + (f" and {len(paths) - 5} more" if len(paths) > 5 else "")
