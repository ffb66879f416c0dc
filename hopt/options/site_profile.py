"""Site profiles: default cluster options for every study at a site."""

from __future__ import annotations

import os
from pathlib import Path

from hopt.options.option_merging import OptionValues, parse_cluster_block


def load_site_profile() -> OptionValues:
    """Load the profile that ``HOPT_SITE`` selects, by default ``~/.config/hopt/site.yaml``.

    ``HOPT_SITE`` is a file path, or the name of a profile in the default profile's directory.
    """
    config_directory = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "hopt")
    profile_name = os.environ.get("HOPT_SITE")
    path = (
        Path(profile_name).expanduser()
        if profile_name and ("/" in profile_name or "." in profile_name)
        else config_directory / f"{profile_name or 'site'}.yaml"
    )
    if not profile_name and not os.path.exists(path):
        return {}
    from hopt.options.yaml_loader import read_yaml_file

    block = read_yaml_file(path)
    return parse_cluster_block(block["cluster"] if block.keys() == {"cluster"} else block, str(path))
