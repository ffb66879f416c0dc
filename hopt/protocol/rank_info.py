"""A runner's rank, node and network address."""

from __future__ import annotations

import os
import socket
from typing import NamedTuple


class RankInfo(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    node_rank: int
    node_count: int
    node: str
    worker_index: int = 0  # set by the local backend only

    @classmethod
    def from_environment(cls) -> RankInfo:
        env = os.environ
        if "HOPT_LOCAL_RANK_INFO" in env:  # set by the local backend, and removed so that no trial inherits it
            rank, world_size, worker_index = map(int, env.pop("HOPT_LOCAL_RANK_INFO").split())
            return cls(rank, world_size, rank, 0, 1, socket.gethostname(), worker_index)
        variable_suffixes = ("PROCID", "STEP_NUM_TASKS", "LOCALID", "NODEID", "STEP_NUM_NODES")
        rank, world_size, local_rank, node_rank, node_count = (
            int(env[f"SLURM_{suffix}"]) for suffix in variable_suffixes
        )
        return cls(rank, world_size, local_rank, node_rank, node_count, env["SLURMD_NODENAME"])

    @property
    def ranks_per_node(self) -> int:
        return -(-self.world_size // self.node_count)

    def get_addresses(self) -> tuple[str, str]:
        """Return this node's IP address and that of the node that ran srun. Node names do not always resolve."""
        if self.node_count == 1:
            return "127.0.0.1", "127.0.0.1"
        srun_address = os.environ["SLURM_LAUNCH_NODE_IPADDR"]
        with socket.socket(socket.AF_INET6 if ":" in srun_address else socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
            udp_socket.connect((srun_address, 9))  # selects the route without sending a packet
            return udp_socket.getsockname()[0], srun_address
