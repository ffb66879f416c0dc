"""Merges cluster options from their sources: the defaults, then the site profile, then the script or study file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from hopt.errors import SettingError
from hopt.options.cluster_options import OPTION_DEFINITIONS, ClusterOptions
from hopt.store.resources import get_conflicting_options, is_option_set, normalize_option_name
from hopt.util.interpolation import escape_interpolations
from hopt.util.validation import parse_mapping, parse_string_list

OptionValues = dict[str, Any]
"""The options that one source sets, by their names in ``ClusterOptions``."""

_NAMES_BY_ALIAS = {
    option.test_tube_alias: name for name, option in OPTION_DEFINITIONS.items() if option.test_tube_alias
}
_OMEGACONF_MISSING = "???"  # a merge would silently ignore this value


def parse_cluster_block(block: Any, source: str) -> OptionValues:
    """Parse ``block``: a site profile, or a study file's ``cluster`` block."""
    block = parse_mapping(source, block, [*OPTION_DEFINITIONS, *_NAMES_BY_ALIAS])
    values = {_NAMES_BY_ALIAS.get(key, key): value for key, value in block.items()}
    mail_defaults = {"on_done": True, "on_fail": True} if values.get("email") else {}
    return normalize_options(mail_defaults | values, source)


def normalize_options(values: Mapping[str, Any], source: str) -> OptionValues:
    """Check that each of ``values`` has its declared container type, and move ``omit`` into ``options``."""
    normalized_options: OptionValues = {}
    for name, value in values.items():
        default = OPTION_DEFINITIONS[name].default
        if isinstance(default, list):
            value = parse_string_list(name, value)
        elif isinstance(default, dict):
            value = parse_mapping(f"{name} in {source}", value)
        elif isinstance(value, dict | list | tuple):
            if value:
                raise SettingError(f"{name} in {source} takes one value, not {value!r:.60}.")
            value = None
        normalized_options[name] = value
    sbatch_options = normalized_options.get("options", {}) | dict.fromkeys(normalized_options.pop("omit", ()))
    for name, value in (*normalized_options.items(), *sbatch_options.items()):
        if _OMEGACONF_MISSING in map(str, value if isinstance(value, list) else [value]):
            raise SettingError(
                f"{name} in {source} is {_OMEGACONF_MISSING}, which marks a missing value. Set it or remove it."
            )
    return normalized_options | {
        "options": {normalize_option_name(name): value for name, value in sbatch_options.items()}
    }


def merge_options(*sources: OptionValues) -> ClusterOptions:
    """Merge the normalized ``sources`` over the defaults, and validate the result. Later sources take precedence."""
    from omegaconf import OmegaConf  # attempts import this module and never merge, so they skip this slow import

    def create_config(values: OptionValues) -> Any:
        return OmegaConf.create(escape_interpolations(values), flags={"allow_objects": True})

    config = create_config(vars(ClusterOptions()))
    for values in sources:
        for name in _get_superseded_sbatch_options(config.options, values):
            del config.options[name]
        extended_lists = {
            name: [*config[name], *value]
            for name, value in values.items()
            if OPTION_DEFINITIONS[name].is_cumulative and isinstance(value, list)
        }
        config = OmegaConf.merge(config, create_config(values | extended_lists))
    merged_options: Any = OmegaConf.to_container(config, resolve=True)
    return ClusterOptions(**{name: _parse_option(name, value) for name, value in merged_options.items()})


def get_environment_overrides() -> OptionValues:
    """Return the options that environment variables set, which override all other sources."""
    return {"backend": backend} if (backend := os.environ.get("HOPT_BACKEND")) else {}


def _get_superseded_sbatch_options(earlier_options: Mapping[str, Any], values: OptionValues) -> list[str]:
    """Return the names in ``earlier_options`` that conflict with ``values``. Omitted options remain omitted."""
    sbatch_names = [name for name, value in values.get("options", {}).items() if is_option_set(value)]
    omitted_names = {name for name, value in earlier_options.items() if not is_option_set(value)}
    for name, value in values.items() if earlier_options else ():
        sbatch_name = OPTION_DEFINITIONS[name].sbatch_option
        if sbatch_name and sbatch_name not in omitted_names and _parse_option(name, value) is not None:
            sbatch_names.append(sbatch_name)
    conflicting_names = get_conflicting_options(sbatch_names)
    return [name for name in earlier_options if name in conflicting_names and name not in omitted_names]


def _parse_option(name: str, value: Any) -> Any:
    option = OPTION_DEFINITIONS[name]
    if not option.parse:
        return value
    label = f"{name} ({option.test_tube_alias})" if option.test_tube_alias else name
    return [option.parse(label, item) for item in value] if isinstance(value, list) else option.parse(label, value)
