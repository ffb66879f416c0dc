"""hopt's connections between the ranks of an attempt, which synchronize saves and stops.

torch's process group is not used, because a trial may create no group, or destroy it before the final checkpoint.
"""

from __future__ import annotations

import socket
import time
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from hopt.errors import HoptError, PeerRankLostError
from hopt.protocol.attempt_spec import AttemptSpec

_CONNECT_TIMEOUT_S = 1800


class RankGroup:
    def __init__(self, spec: AttemptSpec, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        self._address, self._auth_key = (spec.rank_addresses[0], spec.rank_group_port), spec.auth_token.encode()
        self._peers: list[Connection[Any, Any]] = []
        if world_size > 1:
            self._peers = self._accept_peers() if rank == 0 else [self._connect_to_rank_0()]

    def all_gather(self, operation: str, value: Any) -> list[Any]:
        """Return every rank's ``value``, rank 0's first, after all ranks have called with the same ``operation``."""
        if self.world_size == 1:
            return [value]
        try:
            if self.rank == 0:
                entries = [(operation, value), *(peer.recv() for peer in self._peers)]
                for peer in self._peers:
                    peer.send(entries)
            else:
                self._peers[0].send((operation, value))
                entries = self._peers[0].recv()
        except (EOFError, OSError):
            raise PeerRankLostError(f"Rank {self.rank} lost its connection to another rank of this trial.") from None
        if other_operations := {rank_operation for rank_operation, _ in entries} - {operation}:
            raise HoptError(
                f"Rank {self.rank} is at {operation} while another rank is at {other_operations.pop()}. Every rank "
                "must track the same names and pass the same number of safe points, so give all ranks the same "
                "number of batches."
            )
        return [rank_value for _, rank_value in entries]

    def _accept_peers(self) -> list[Connection[Any, Any]]:
        from multiprocessing import AuthenticationError

        peers: list[Connection[Any, Any]] = []
        with Listener(self._address, backlog=socket.SOMAXCONN, authkey=self._auth_key) as listener:
            while len(peers) < self.world_size - 1:
                try:
                    peers.append(listener.accept())
                except (AuthenticationError, EOFError, ConnectionError):
                    continue  # the client is not a rank of this attempt
        return peers

    def _connect_to_rank_0(self) -> Connection[Any, Any]:
        deadline = time.monotonic() + _CONNECT_TIMEOUT_S
        while time.monotonic() < deadline:
            try:
                return Client(self._address, authkey=self._auth_key)
            except ConnectionRefusedError:
                time.sleep(0.02)
        host, port = self._address
        raise HoptError(
            f"Rank {self.rank} could not connect to rank 0 at {host}:{port} within {_CONNECT_TIMEOUT_S} s. "
            "Call trial.track() and trial.resumable() on every rank."
        )
