"""Finds the models that a loop has trained, so that a checkpoint shows their weights under their variables' names."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from hopt.trial.checkpoint import tracked_state
from hopt.trial.snapshot.graph_capture import GraphCapture
from hopt.trial.snapshot.graph_walk import format_visit_path

_MAX_UNCHANGED_FRACTION = 0.1


def find_trained_models(capture: GraphCapture) -> dict[str, Any]:
    """Return the outermost modules that have changed weights. ``self.model`` is named ``model`` if that is unique."""
    if not (nn := sys.modules.get("torch.nn")):
        return {}
    module_visits = [visit for visit in capture.visits.values() if issubclass(type(visit.value), nn.Module)]
    child_ids = {id(child) for visit in module_visits for child in vars(visit.value).get("_modules", {}).values()}
    models: dict[str, Any] = {}
    for visit in module_visits:
        is_variable = visit.parent and not visit.parent.parent
        if (is_variable or id(visit.value) not in child_ids) and any(
            _has_changed(capture, parameter) for parameter in visit.value.parameters()
        ):
            path = format_visit_path(visit)
            short_name = path.rpartition(".")[2]
            models[path if short_name in models else short_name] = visit.value
    return models


def get_changed_weights(capture: GraphCapture, model: Any) -> dict[str, Any]:
    """Return the ``state_dict`` of ``model``; only its changed tensors if the others would enlarge the checkpoint."""
    weights = _get_weights(model)
    unchanged_sizes = {name: tensor.nbytes for name, tensor in weights.items() if not _has_changed(capture, tensor)}
    if sum(unchanged_sizes.values()) > _MAX_UNCHANGED_FRACTION * sum(tensor.nbytes for tensor in weights.values()):
        return {name: tensor for name, tensor in weights.items() if name not in unchanged_sizes}
    return weights


class FinalWeights:
    """Gives a model's weights at the end of the trial, without keeping a deleted model in GPU memory."""

    def __init__(self, model: Any) -> None:
        self._weights = _get_weights(model, keep_vars=True)
        self._model_reference = weakref.ref(model, _create_offloader(self._weights))

    def get_weights(self) -> dict[str, Any]:
        model = self._model_reference()
        return self._weights if model is None else _get_weights(model)


def _create_offloader(weights: dict[str, Any]) -> Any:
    return lambda _: weights.update({name: tensor.detach().cpu() for name, tensor in weights.items()})


def _get_weights(model: Any, keep_vars: bool = False) -> dict[str, Any]:
    """Return only the tensors of the ``state_dict``, because other objects may need the trial's classes to load."""
    weights = sys.modules["torch.nn"].Module.state_dict(model, keep_vars=keep_vars)
    for name in [name for name, tensor in weights.items() if not tracked_state.is_plain_tensor(tensor)]:
        del weights[name]
    return weights


def _has_changed(capture: GraphCapture, tensor: Any) -> bool:
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tracked_state.is_plain_tensor(tensor) and capture.has_changed_content(tensor.untyped_storage())
