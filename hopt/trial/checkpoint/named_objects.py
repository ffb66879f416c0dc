"""The objects that a checkpoint shows under their names: those passed to ``track``, and the trained models."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from hopt.trial.checkpoint import cuda_state, tracked_state
from hopt.trial.checkpoint.checkpoint_content import EXTRAS_KEY
from hopt.trial.checkpoint.model_weights import FinalWeights
from hopt.trial.snapshot.libraries import has_own_state_dict


class NamedObjects:
    def __init__(self) -> None:
        self._tracked_objects: dict[str, Any] = {}
        self._initial_parts: dict[str, dict[tracked_state.KeyPath, Any]] = {}
        self._sharded_objects: dict[str, Any] = {}
        self._trained_models: dict[str, FinalWeights] = {}
        # The index of the last `track` call for each name; -1 after a call in a loop, where a replay skips calls.
        self._call_indexes: dict[str, int] = {}

    @property
    def has_tracked_objects(self) -> bool:
        return bool(self._tracked_objects or self._sharded_objects)

    @property
    def has_sharded_objects(self) -> bool:
        return bool(self._sharded_objects)

    def track_object(self, name: str, value: Any) -> None:
        if tracked_state.is_sharded(value):
            self._add_sharded_object(name, value)
        else:
            tracked_state.validate_trackable(name, value)
            self._tracked_objects[name], self._initial_parts[name] = value, tracked_state.find_mutable_parts(value)

    def count_call(self, name: str, is_inside_loop: bool) -> int:
        """Return the index of this ``track`` call among those for ``name``."""
        previous_index = self._call_indexes.get(name)
        is_counted = not is_inside_loop and previous_index != -1
        self._call_indexes[name] = (0 if previous_index is None else previous_index + 1) if is_counted else -1
        return self._call_indexes[name]

    def set_trained_models(self, models: dict[str, Any]) -> None:
        """Put ``models`` into the final checkpoint, instead of the models of an earlier loop."""
        self._trained_models = {} if models else self._trained_models
        for name, model in models.items():
            if not tracked_state.is_sharded(model):
                self._trained_models[name] = FinalWeights(model)
            elif not any(model is other for other in self._sharded_objects.values()):
                self._add_sharded_object(name, model)

    def _add_sharded_object(self, name: str, value: Any) -> None:
        from hopt.trial.checkpoint import sharded_state

        sharded_state.keep_process_group()
        self._sharded_objects[name] = value

    # Saving

    def get_entries(self) -> dict[str, Any]:
        """Return the entries from which ``restore_objects`` restores the tracked objects."""
        objects = self._tracked_objects
        extras = {name: tracked_state.get_auxiliary_state(value) for name, value in objects.items()}
        return {**{name: tracked_state.get_state(value) for name, value in objects.items()}, EXTRAS_KEY: extras}

    def get_final_entries(self) -> dict[str, Any]:
        weights = {name: model.get_weights() for name, model in self._trained_models.items()}
        return weights | {name: tracked_state.get_state(value) for name, value in self._tracked_objects.items()}

    def get_metadata(self) -> dict[str, Any]:
        unreplaced_paths = {name: self._find_unreplaced_paths(name) for name in self._tracked_objects}
        return {"kept": unreplaced_paths, "track_calls": self._call_indexes}

    def save_shards(self, directory: Path) -> None:
        from hopt.trial.checkpoint import sharded_state

        sharded_state.save_shards(self._sharded_objects, directory)

    def _find_unreplaced_paths(self, name: str) -> list[tracked_state.KeyPath]:
        """Return the paths in the tracked object ``name`` whose parts have not been replaced since ``track``."""
        initial_parts = self._initial_parts[name]
        current_parts = tracked_state.find_mutable_parts(self._tracked_objects[name]) if initial_parts else {}
        return [path for path, part in initial_parts.items() if current_parts.get(path) is part]

    # Restoring

    def select_saved_names(self, names: Iterable[str], metadata: dict[str, Any]) -> list[str]:
        """Return the ``names`` whose current objects are the ones that the checkpoint with ``metadata`` has saved."""
        saved_indexes = metadata.get("track_calls")
        return [
            name
            for name in names
            if name in self._tracked_objects
            and (saved_indexes is None or saved_indexes.get(name) == self._call_indexes[name] != -1)
        ]

    def restore_objects(self, names: list[str] | None, content: dict[str, Any], metadata: dict[str, Any]) -> None:
        """Restore the tracked objects ``names`` in place; all of them if ``names`` is None."""
        cuda_state.synchronize_devices()
        for name in self._tracked_objects if names is None else names:
            if name in metadata["kept"]:
                part_arguments = self._initial_parts[name], metadata["kept"][name]
                tracked_state.restore_object(
                    self._tracked_objects[name], content[name], content[EXTRAS_KEY][name], *part_arguments
                )

    def load_shards(self, directory: Path) -> None:
        if self._sharded_objects:
            from hopt.trial.checkpoint import sharded_state

            sharded_state.load_shards(self._sharded_objects, directory)

    def load_own_states(self, read_content: Callable[[], dict[str, Any]]) -> None:
        """Call the tracked objects' own ``load_state_dict`` methods, which take precedence over the snapshot."""
        content: dict[str, Any] = {}
        for name, value in self._tracked_objects.items():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
            if any(map(has_own_state_dict, (value, *items))):
                content = content or read_content()
                if name in content:
                    tracked_state.load_own_states(value, content[name])
