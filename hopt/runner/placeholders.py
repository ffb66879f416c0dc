"""The ``{name}`` placeholders and ``$VARIABLE`` references in a study file's ``command`` and ``env``."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from hopt.protocol.attempt_spec import AttemptSpec
from hopt.protocol.rank_info import RankInfo
from hopt.store.settings import StudySettings
from hopt.store.study_directory import StudyDirectory
from hopt.trial.context import get_trial_params

BUILT_IN_PLACEHOLDERS = (
    "dir", "number", "rank", "local_rank", "node_rank", "world_size", "nodes", "gpus", "hosts", "endpoint",
    "endpoints", "master_addr", "master_port", "stage",
)  # fmt: skip
_NAME_PATTERN = r"[A-Za-z_][\w.-]*"
PLACEHOLDER_PATTERN = re.compile(
    rf"(?P<variable>\$\w+|\$\{{\w+\}})|\{{(?P<literal>\{{{_NAME_PATTERN}\}})\}}|\{{(?P<name>{_NAME_PATTERN})\}}"
)


def get_placeholder_values(settings: StudySettings, spec: AttemptSpec, rank_info: RankInfo) -> dict[str, Any]:
    """Return the values of ``BUILT_IN_PLACEHOLDERS``, overridden by the trial's parameters."""
    endpoints = [f"{address}:{port}" for address, port in zip(spec.rank_addresses, spec.rank_ports, strict=False)]
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if settings.gpus_per_worker else []
    built_in_values = {
        "dir": StudyDirectory(spec.study_path).get_trial_directory(spec.trial_number).path,
        "number": spec.trial_number,
        "rank": rank_info.rank,
        "local_rank": rank_info.local_rank,
        "node_rank": rank_info.node_rank,
        "world_size": rank_info.world_size,
        "nodes": rank_info.node_count,
        "gpus": sum(map(bool, visible_gpus)) or settings.gpus_per_worker // rank_info.node_count,
        "hosts": ",".join(spec.rank_addresses[:: rank_info.ranks_per_node]),
        "endpoint": endpoints[rank_info.rank],
        "endpoints": ",".join(endpoints),
        "master_addr": spec.rank_addresses[0],
        "master_port": spec.master_port,
        "stage": os.environ.get("HOPT_STAGE", ""),
    }
    return {name: built_in_values[name] for name in BUILT_IN_PLACEHOLDERS} | get_trial_params(settings, spec)


def substitute_placeholders(text: str, values: Mapping[str, Any]) -> str:
    """Substitute ``{name}`` and ``$VARIABLE`` in one pass, so that substituted values are not expanded again."""

    def get_replacement(match: re.Match[str]) -> str:
        if match["name"]:
            return format_value(values[match["name"]])
        return match["literal"] or os.path.expandvars(match[0])

    return PLACEHOLDER_PATTERN.sub(get_replacement, text)


def format_value(value: Any) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)
