"""Detection of resource requests that Slurm would accept and then leave pending indefinitely."""

from __future__ import annotations

import math

from hopt.backends.slurm.commands import run_command
from hopt.backends.slurm.output_parser import PARTITIONS_ARGV, parse_partitions, parse_time_field_s
from hopt.errors import SchedulerError, SettingError
from hopt.store.resources import Resources
from hopt.util.validation import format_suggestion


def validate_partition_limits(resources: Resources) -> None:
    """Raise ``SettingError`` if no requested partition allows ``resources``. If the query fails, sbatch validates."""
    try:
        partitions = parse_partitions(run_command(*PARTITIONS_ARGV, cluster=str(resources.options.get("clusters", ""))))
    except SchedulerError:
        return
    default_names = [name for name, partition in partitions.items() if partition.get("Default") == "YES"]
    requested_names = (
        str(resources.options["partition"]).split(",") if "partition" in resources.options else default_names
    )
    for name in requested_names:
        if name not in partitions:
            raise SettingError(f"This cluster has no partition {name!r}. {format_suggestion(name, partitions)}")
    errors = [_get_limit_error(name, partitions[name], resources) for name in requested_names]
    if errors and all(errors) and "qos" not in resources.options:  # a QOS can override a partition's limits
        raise SettingError(errors[0])


def _get_limit_error(name: str, partition: dict[str, str], resources: Resources) -> str | None:
    if parse_time_field_s(partition["MaxTime"]) < resources.time_limit_s < math.inf:
        return (
            f"job_time is {resources.options['time']}, but the partition {name!r} has a time limit of "
            f"{partition['MaxTime']}. Decrease job_time: trials resume across allocations."
        )
    node_limits = [int(partition[key]) for key in ("MaxNodes", "TotalNodes") if partition.get(key, "").isdigit()]
    if (max_nodes := min(node_limits, default=math.inf)) < resources.node_count:
        return f"A trial needs {resources.node_count} nodes, but the partition {name!r} allows {max_nodes}."
    return None
