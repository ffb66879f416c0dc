"""submitit's ``Checkpointable`` protocol: a callable's checkpoint method returns the call that resumes it."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from hopt.errors import HoptError
from hopt.trial.checkpoint.checkpointer import Checkpointer, CheckpointMetadata
from hopt.trial.runner_client import RunnerClient

# Keys in a checkpoint's metadata.
_SUBMISSION_KEY = "submitit"
_RNG_STATES_KEY = "submitit_rng"


def is_checkpointable(function: Any) -> bool:
    helpers_module = sys.modules.get("submitit.helpers")  # no Checkpointable exists before submitit is imported
    return hasattr(function, "__submitit_checkpoint__") or bool(
        helpers_module and isinstance(function, helpers_module.Checkpointable)
    )


class CheckpointableCall:
    """The call to run: ``initial_call``, or the checkpoint's ``DelayedSubmission`` in a resumed attempt."""

    def __init__(self, initial_call: partial[Any], checkpointer: Checkpointer, client: RunnerClient) -> None:
        self._checkpointer, self._client, self._has_warned = checkpointer, client, False
        metadata = checkpointer.load_metadata()
        self._pickled_submission: bytes | None = metadata.get(_SUBMISSION_KEY)
        self.call = initial_call
        if self._pickled_submission:
            submission = pickle.loads(self._pickled_submission)
            self.call = partial(submission.function, *submission.args, **submission.kwargs)
            checkpointer.rng_manager.restore_states(metadata.get(_RNG_STATES_KEY))
        self.checkpoint_method = _find_checkpoint_method(self.call.func)
        checkpointer.register_metadata_provider(self._get_metadata)

    def _get_metadata(self) -> CheckpointMetadata | None:
        # A submission can name a plain function, and a trial can use track instead. Later attempts run the same call.
        if not self.checkpoint_method or self._checkpointer.has_managed_state:
            return {_SUBMISSION_KEY: self._pickled_submission}
        submission = self.checkpoint_method(*self.call.args, **self.call.keywords)
        if submission is None:
            self._warn_of_skipped_checkpoint()
            return None
        # submitit also checks only the class name, so that projects can copy the class.
        if type(submission).__name__ != "DelayedSubmission":
            raise HoptError(
                f"The checkpoint method of {type(self.call.func).__name__} must return a "
                f"submitit.helpers.DelayedSubmission or None, not {submission!r:.80}."
            )
        rng_states = self._checkpointer.rng_manager.capture_states()
        return {_SUBMISSION_KEY: _pickle_submission(submission), _RNG_STATES_KEY: rng_states}

    def _warn_of_skipped_checkpoint(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._client.send_warning(
                "checkpoint skipped",
                f"The checkpoint method of {type(self.call.func).__name__} returned None, so no checkpoint was saved. "
                "If the trial is interrupted, it resumes from its previous checkpoint or restarts.",
            )


def _pickle_submission(submission: Any) -> bytes:
    """Store the script's classes by reference if possible, so that ``retry --current-code`` runs their new code."""
    try:
        return pickle.dumps(submission, protocol=4)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        return cloudpickle.dumps(submission)


def _find_checkpoint_method(function: Any) -> Callable[..., Any] | None:
    method = getattr(function, "__submitit_checkpoint__", None) or getattr(function, "checkpoint", None)
    return method if callable(method) else None
