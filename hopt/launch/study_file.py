"""Parses a study file and its ``key=value`` overrides into a ``StudySpec``."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hopt.errors import SettingError
from hopt.launch.program_validation import resolve_program
from hopt.launch.study_spec import DEFAULT_LOG_PATH, StudySpec
from hopt.options.cluster_options import ClusterOptions
from hopt.options.cluster_settings import build_cluster_settings
from hopt.options.option_merging import get_environment_overrides, merge_options, parse_cluster_block
from hopt.options.search_options import SearchOptions
from hopt.options.site_profile import load_site_profile
from hopt.options.yaml_loader import parse_yaml, read_yaml_file
from hopt.search.space import Choice, Dimension, Range, Space, to_jsonable, validate_strategy
from hopt.store.settings import StudySettings
from hopt.util.interpolation import escape_interpolations
from hopt.util.validation import format_suggestion, parse_bool, parse_mapping

_KEYS = ("name", "log_path", "command", "function", "metric", "search", "space", "env", "stop_signal", "cluster")
_SEARCH_KEYS = (
    "strategy", "nb_trials", "nb_workers", "seed", "budget_hours", "early_stopping", "trial_length",
    "starting_points", "learn_from", "enable_auto_resubmit",
)  # fmt: skip
_RANGE_KEYS = ("low", "high", "log", "type", "nb_samples")
_SHELL_CODE_KEYS = ("setup", "commands")
# After "${", this pattern matches a resolver or a key of the file. Any other "${" starts a shell variable.
_INTERPOLATION_PATTERN = rf"oc\.|\.|(?:{'|'.join(_KEYS)})[.\[}}]"


def load_study_spec(path: Path, overrides: Sequence[str], is_dry_run: bool, is_local: bool) -> StudySpec:
    config = _load_config(path, overrides)
    search_config = parse_mapping("search", config.get("search"), _SEARCH_KEYS)
    strategy = validate_strategy(search_config.pop("strategy", "grid_search"))
    cluster = _load_cluster_options(config, is_local)
    space_entries = dict(_flatten_space(parse_mapping("space", config.get("space"))))
    fixed_params = {
        name: to_jsonable(value) for name, value in space_entries.items() if not isinstance(value, list | dict)
    }
    space = Space(
        [_parse_dimension(name, value, strategy) for name, value in space_entries.items() if name not in fixed_params]
    )
    metric_names, directions = _parse_metrics(config)
    if "starting_points" in search_config:
        search_config["starting_points"] = [
            _flatten_point(point, space) for point in _to_list(search_config["starting_points"])
        ]
    if isinstance(trial_length := search_config.get("trial_length"), str) and trial_length not in space_entries:
        raise SettingError(
            f"trial_length refers to {trial_length!r}, which is not in the space. "
            f"{format_suggestion(trial_length, space_entries)}"
        )
    return StudySpec(
        name=str(config.get("name") or path.stem),
        log_path=str(config.get("log_path") or DEFAULT_LOG_PATH),
        cluster=cluster,
        search=SearchOptions(**search_config, direction=directions, dry_run=is_dry_run),
        strategy=strategy,
        space=space,
        resolve_program=partial(resolve_program, config, space, fixed_params, metric_names),
    )


def load_cluster_settings(path: Path | None, overrides: Sequence[str]) -> tuple[StudySettings, Path]:
    """Return only the cluster's settings and the log path, for ``hopt doctor``."""
    config = _load_config(path, overrides)
    settings = build_cluster_settings(_load_cluster_options(config), str(config.get("name") or "doctor"))
    return settings, Path(str(config.get("log_path") or "."))


def _load_cluster_options(config: dict[str, Any], is_local: bool = False) -> ClusterOptions:
    overrides = {"backend": "local"} if is_local else get_environment_overrides()
    # Unlike optimize_parallel_cluster_gpu, a study file requests no GPU by default.
    return merge_options(
        {"gpus": 0}, load_site_profile(), parse_cluster_block(config.get("cluster"), "cluster"), overrides
    )


def _load_config(path: Path | None, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the file's content with ``overrides`` applied, and with ``${key}`` and ``${oc.env:NAME}`` resolved."""
    try:
        config = OmegaConf.create(_escape_shell_variables(read_yaml_file(path) if path else {}))
        for override in overrides:
            key, separator, text = override.partition("=")
            if not separator or not key:
                raise SettingError(f"The override {override!r} must be key=value, as in search.nb_trials=10.")
            if not text:
                raise SettingError(f"The override {override!r} has no value. To unset a key, write {key}=null.")
            _reject_space_typo(config, key)
            value = text if key == "command" else parse_yaml(text, f"The override of {key}")
            OmegaConf.update(config, key, _escape_shell_variables(value, key.rpartition(".")[2]), merge=False)
        return parse_mapping(str(path), OmegaConf.to_container(config, resolve=True, throw_on_missing=True), _KEYS)
    except OmegaConfBaseException as error:
        raise SettingError(f"{error.full_key or path}: {str(error).splitlines()[0]}") from None


def _reject_space_typo(config: Any, key: str) -> None:
    """Reject a misspelled ``key``, which would add a parameter to the space instead of overriding one."""
    parent_key, _, name = key.rpartition(".")
    parent_node: Any = OmegaConf.select(config, parent_key) if key.startswith("space.") else None
    if (
        OmegaConf.is_dict(parent_node)
        and name not in parent_node
        and difflib.get_close_matches(name, map(str, parent_node), cutoff=0.8)
    ):
        suggestion = format_suggestion(name, map(str, parent_node))
        raise SettingError(f"{parent_key} has no key {name!r}. {suggestion} To add the key, edit the file.")


def _escape_shell_variables(value: Any, key: object = None) -> Any:
    """Escape each ``${`` in ``value``, which is stored under ``key``, that OmegaConf must not resolve."""
    if isinstance(value, dict):
        return {child_key: _escape_shell_variables(child, child_key) for child_key, child in value.items()}
    return escape_interpolations(value, None if key in _SHELL_CODE_KEYS else _INTERPOLATION_PATTERN)


def _flatten_space(space: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in space.items():
        if isinstance(value, dict) and not {"low", "high", "min", "max"} & value.keys():
            yield from _flatten_space(parse_mapping(key, value), f"{prefix}{key}.")
        elif isinstance(value, str) and re.fullmatch(r"[-+.\de]+(, *[-+.\de]+)+", value):
            raise SettingError(
                f"space.{prefix}{key} is the string {value!r}. Put a list in brackets: [{value}]; or, for the "
                f"string, write [{value!r}]."
            )
        else:
            yield f"{prefix}{key}", value


def _parse_dimension(name: str, value: Any, strategy: str) -> Dimension:
    if isinstance(value, list):
        return Choice.from_options(name, value)
    range_config = parse_mapping(f"The range space.{name}", value, _RANGE_KEYS)
    low, high, type_name = range_config.get("low"), range_config.get("high"), range_config.get("type")
    if type_name not in ("int", "float", None):
        raise SettingError(f"The type of space.{name} must be int or float, not {type_name!r}.")
    has_integer_bounds = type(low) is int and type(high) is int
    if type_name is None and has_integer_bounds and high - low == 1:  # type: ignore[operator]
        raise SettingError(
            f"space.{name} has consecutive integer bounds, so its type is ambiguous. Add `type: float` or `type: int`."
        )
    is_log = parse_bool(f"log of {name}", range_config.get("log"))
    is_integer = type_name == "int" if type_name else has_integer_bounds
    return Range.from_bounds(name, low, high, is_log, is_integer).to_dimension(strategy, range_config.get("nb_samples"))


def _flatten_point(point: Any, space: Space, prefix: str = "") -> dict[str, Any]:
    params: dict[str, Any] = {}
    for key, value in parse_mapping("A starting point", point).items():
        is_nested = isinstance(value, dict) and prefix + key not in space.shape
        params |= _flatten_point(value, space, f"{prefix}{key}.") if is_nested else {prefix + key: value}
    return params


def _parse_metrics(config: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Return the metrics' names and directions."""
    entries = [{"name": entry} if isinstance(entry, str) else entry for entry in _to_list(config.get("metric"))]
    metrics = [parse_mapping("metric", entry, ("name", "direction")) for entry in entries]
    metric_names = [str(metric["name"]) for metric in metrics if metric.get("name")]
    if "command" in config and len(metric_names) < len(metrics):
        raise SettingError("metric needs the name that the command prints, as in `metric: {name: val_loss}`.")
    return metric_names, [metric.get("direction", "minimize") for metric in metrics] or ["minimize"]


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
