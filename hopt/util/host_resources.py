"""The CPUs, GPUs, memory and ports that are available to this process."""

from __future__ import annotations

import os
import random
import shutil
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_PORT_RANGE = range(20_000, 32_000)  # below the kernel's ephemeral ports


def get_allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def get_visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu.strip() for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu.strip() not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    output = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in output.splitlines()))]


def get_partition(items: Sequence[object], index: int, partition_count: int) -> list[str]:
    """Return partition ``index`` of ``items``. If ``partition_count`` exceeds the item count, assign round-robin."""
    partition_size = max(1, len(items) // partition_count)
    return (
        [str(items[(index * partition_size + offset) % len(items)]) for offset in range(partition_size)]
        if items
        else []
    )


def find_free_ports(port_count: int) -> list[int]:
    ports: set[int] = set()
    while len(ports) < port_count:
        with socket.socket() as test_socket, suppress(OSError):
            test_socket.bind(("", port := random.SystemRandom().choice(_PORT_RANGE)))
            ports.add(port)
    return list(ports)


def read_oom_kill_count() -> int:
    """Return the number of OOM kills in this process's cgroup. An exit status shows only SIGKILL."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, cgroup = line.split(":", 2)
            for path in (f"/sys/fs/cgroup{cgroup}/memory.events", f"/sys/fs/cgroup/memory{cgroup}/memory.oom_control"):
                if controllers in ("", "memory") and os.path.exists(path):
                    return int(dict(map(str.split, Path(path).read_text().splitlines())).get("oom_kill", 0))
    return 0


def get_memory_limit_bytes(trials_per_job: int) -> float:
    """Return the memory that is available to one rank of one trial."""
    env = os.environ
    if "SLURM_MEM_PER_CPU" in env:
        return int(env["SLURM_MEM_PER_CPU"]) * int(env.get("SLURM_CPUS_PER_TASK", "1")) * 2**20 / trials_per_job
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    node_bytes = int(env.get("SLURM_MEM_PER_NODE", "0")) * 2**20 or physical_bytes
    return node_bytes / int(env.get("LOCAL_WORLD_SIZE", "1")) / trials_per_job
