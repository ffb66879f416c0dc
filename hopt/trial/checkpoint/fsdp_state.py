"""The state that FSDP keeps outside the sharded parameters."""

from __future__ import annotations

import sys
from typing import Any


def _list_sharded_modules() -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    return [module for module in list(registry) if isinstance(module, getattr(fsdp, "FSDPModule", ()))]


def reshard_modules() -> None:
    """Put the sharded parameters back into their modules. A forward pass can leave the gathered ones there."""
    for module in _list_sharded_modules():
        module.reshard()


def has_unreduced_gradients() -> bool:
    """Whether gradients were accumulated without synchronization, and so are not yet in the sharded parameters."""
    states = [module._get_fsdp_state() for module in _list_sharded_modules()]
    groups = [
        group for state in states for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    ]
    return any(
        parameter.unsharded_accumulated_grad is not None
        or getattr(getattr(parameter, "_unsharded_param", None), "grad", None) is not None
        for group in groups
        if group
        for parameter in group.fsdp_params
    )
