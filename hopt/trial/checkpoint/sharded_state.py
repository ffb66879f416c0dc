"""Sharded models and their optimizers (FSDP), saved through ``torch.distributed.checkpoint``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from hopt.errors import HoptError


def keep_process_group() -> None:
    """Disable ``destroy_process_group``: the final checkpoint needs the group after the training function returns."""
    torch.distributed.destroy_process_group = lambda group=None: None


def save_shards(objects: dict[str, Any], directory: Path) -> None:
    dcp.save(_get_states(objects), checkpoint_id=directory)


def load_shards(objects: dict[str, Any], directory: Path) -> None:
    states = _get_states(objects)
    dcp.load(states, checkpoint_id=directory)
    for name, value in objects.items():
        if isinstance(value, torch.nn.Module):
            set_model_state_dict(value, states[name])
        else:
            set_optimizer_state_dict(_find_model(name, objects), value, states[name])


def _get_states(objects: dict[str, Any]) -> dict[str, Any]:
    return {
        name: get_model_state_dict(value)
        if isinstance(value, torch.nn.Module)
        else get_optimizer_state_dict(_find_model(name, objects), value)
        for name, value in objects.items()
    }


def _find_model(optimizer_name: str, objects: dict[str, Any]) -> Any:
    first_parameter = objects[optimizer_name].param_groups[0]["params"][0]
    for model in objects.values():
        if isinstance(model, torch.nn.Module) and any(parameter is first_parameter for parameter in model.parameters()):
            return model
    raise HoptError(f"The optimizer {optimizer_name!r} is sharded, so its model must be tracked as well.")
