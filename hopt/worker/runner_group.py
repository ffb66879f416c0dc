"""Starts a worker's runner processes, and exchanges messages with the runners over pipes."""

from __future__ import annotations

import ipaddress
import logging
import os
import select
import subprocess
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from hopt.backends.base import Backend
from hopt.backends.interpreter import INTERPRETER_DEFAULTS, build_runner_argv
from hopt.protocol.messages import FreePorts, Message, MessageDecoder, RawOutput, RunnerReady, encode_message

logger = logging.getLogger(__name__)

_EXIT_TIMEOUT_S = 15


class RunnerGroup:
    def __init__(self, backend: Backend, worker_index: int) -> None:
        self.output_tail: deque[str] = deque(maxlen=5)  # the last lines that were not messages
        self.has_exited = False
        self._ready_messages: dict[int, RunnerReady] = {}
        self._free_ports: defaultdict[int, list[list[int]]] = defaultdict(list)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._decoders: dict[int, MessageDecoder] = {}
        runner_argv = build_runner_argv(backend.store.path, backend.store.settings)
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        try:
            for argv, env in backend.build_runner_commands(runner_argv, worker_index):
                process = subprocess.Popen(argv, env=INTERPRETER_DEFAULTS | os.environ | env, bufsize=0, **pipes)
                assert process.stdout and process.stderr
                self._processes.append(process)
                self._decoders |= {process.stdout.fileno(): MessageDecoder(), process.stderr.fileno(): MessageDecoder()}
        except OSError as error:
            self.output_tail.append(str(error))
            self.has_exited = True

    @property
    def world_size(self) -> int:
        return len(self._ready_messages)

    @property
    def is_ready(self) -> bool:
        return 0 in self._ready_messages and self.world_size == self._ready_messages[0].world_size

    def get_node(self, rank: int) -> str:
        return self._ready_messages[rank].node

    def get_addresses(self) -> list[str]:
        """Return each rank's IP address."""
        runners = [self._ready_messages[rank] for rank in sorted(self._ready_messages)]
        # The node that ran srun may report a loopback address. The other nodes report that node's external address.
        external_address = next(
            (runner.srun_address for runner in runners if not _is_loopback(runner.srun_address)), None
        )
        return [
            external_address if external_address and _is_loopback(runner.address) else runner.address
            for runner in runners
        ]

    def reserve_ports(self) -> tuple[list[int], int, int]:
        """Return an attempt's ``rank_ports``, ``master_port`` and ``rank_group_port``."""
        ports_by_rank = [self._free_ports[rank].pop(0) for rank in sorted(self._ready_messages)]
        return [ports[0] for ports in ports_by_rank], ports_by_rank[0][1], ports_by_rank[0][2]

    def send_message(self, message: Message) -> None:
        for process in self._processes:
            assert process.stdin
            with suppress(BrokenPipeError):  # receive_messages detects the exit
                process.stdin.write(encode_message(message))

    def receive_messages(self, timeout_s: float, wakeup_fd: int) -> list[Message]:
        """Wait until a runner writes, ``wakeup_fd`` is readable or ``timeout_s`` elapses, and return the messages."""
        poller = select.poll()
        for descriptor in (wakeup_fd, *self._decoders):
            poller.register(descriptor, select.POLLIN)
        messages = []
        for descriptor, _ in poller.poll(0 if self.has_exited else 1000 * max(0, timeout_s)):
            if descriptor != wakeup_fd:
                data = os.read(descriptor, 1 << 16)
                self.has_exited |= not data
                messages += self._decoders[descriptor].decode_messages(data)
        for message in messages:
            self._handle_message(message)
        return messages

    def _handle_message(self, message: Message) -> None:
        match message:
            case RawOutput(text):
                self.output_tail.append(text)
                logger.info("%s", text)
            case RunnerReady(rank):
                self._ready_messages[rank] = message
            case FreePorts(rank, ports):
                self._free_ports[rank].append(ports)

    def close(self) -> None:
        """Close each runner's stdin, which makes the runner terminate its attempts and exit."""
        for process in self._processes:
            try:
                output = b"".join(
                    process.communicate(timeout=_EXIT_TIMEOUT_S if self.is_ready or self.has_exited else 0)
                )
            except subprocess.TimeoutExpired:
                process.terminate()
                continue
            for message in MessageDecoder().decode_messages(output):
                self._handle_message(message)
        self._processes, self._decoders = [], {}


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
