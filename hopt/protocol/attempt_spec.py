"""The input and the output of one attempt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from hopt.store.enums import AttemptEndCause, Capability, ErrorKind
from hopt.store.settings import Point


class AttemptSpec(NamedTuple):
    """The inputs with which a runner starts an attempt. Every rank receives the same spec."""

    study_path: str
    trial_number: int
    point: Point
    rank_addresses: list[str]
    rank_ports: list[int]  # one free port for each rank
    master_port: int  # the port of the trial's own process group
    rank_group_port: int  # the port of hopt's connections between the ranks
    auth_token: str  # known only to this attempt's processes
    code_version: int = 0
    attempt_index: int = 0  # the index among the trial's attempts
    sequence_number: int = 0  # the index among the worker's attempts; identifies the attempt in messages
    slot_index: int = 0
    first_valid_attempt: int = 0
    is_checkpoint_expected: bool = False  # an earlier attempt saved a checkpoint
    reached_rung_count: int = 0
    best_value: float | None = None  # the trial's best value at the last rung that it reached
    capabilities: Sequence[Capability] = ()
    remaining_s: float | None = None  # the job's remaining walltime

    @classmethod
    def from_json(cls, fields: list[Any]) -> AttemptSpec:
        spec = cls(*fields)
        return spec._replace(capabilities=[Capability(value) for value in spec.capabilities])


class RankOutcome(NamedTuple):
    """The outcome of an attempt on one rank."""

    cause: AttemptEndCause
    values: list[float] | None = None
    error: str | None = None
    error_kind: ErrorKind | None = None
    is_node_suspect: bool = False

    @classmethod
    def from_json(cls, fields: list[Any]) -> RankOutcome:
        cause, values, error, error_kind, is_node_suspect = fields
        return cls(AttemptEndCause(cause), values, error, error_kind and ErrorKind(error_kind), is_node_suspect)
