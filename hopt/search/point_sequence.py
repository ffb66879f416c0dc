"""The n-th point of a grid or random search, as a pure function of the seed and n.

The event log does not store these points, so this module's arithmetic is part of the stored format.
"""

from __future__ import annotations

import hashlib
import math
from typing import Any

from hopt.search.space import Space
from hopt.store.records import TrialRecord
from hopt.store.settings import Point, SearchSettings

_FEISTEL_ROUND_COUNT = 6
_MANTISSA_BITS = 53


class PointSequence:
    """The user's starting points, followed by the strategy's other points."""

    def __init__(self, search: SearchSettings) -> None:
        self.space = Space.from_json(search.space)
        self._search_settings = search
        self._space_size = self.space.size
        is_enumerated = search.strategy != "optuna" and self._space_size != math.inf
        self._skipped_indexes = sorted(map(self._get_sequence_index, search.starting_points)) if is_enumerated else []

    def is_sampled(self, point_index: int) -> bool:
        """Whether Optuna's sampler chooses the point at ``point_index``, so that ``get_point`` cannot compute it."""
        return self._search_settings.strategy == "optuna" and point_index >= len(self._search_settings.starting_points)

    def get_trial_point(self, trial: TrialRecord) -> Point:
        if trial.point is not None or self.is_sampled(trial.point_index):
            return trial.point or {}
        return self.get_point(trial.point_index)

    def get_trial_params(self, trial: TrialRecord) -> dict[str, Any]:
        return self.space.point_to_params(self.get_trial_point(trial))

    def get_point(self, point_index: int) -> Point:
        starting_points = self._search_settings.starting_points
        if point_index < len(starting_points):
            return starting_points[point_index]
        sequence_index = point_index - len(starting_points)
        if self._space_size == math.inf:
            return self._sample_point(sequence_index)
        for skipped_index in self._skipped_indexes:
            sequence_index += sequence_index >= skipped_index
        grid_index, point = self._permute_index(sequence_index, is_inverse=False), {}
        for dimension in reversed(self.space.dimensions):  # the last dimension varies fastest, as in test-tube
            grid_index, value_index = divmod(grid_index, int(dimension.size))
            point[dimension.name] = dimension.index_to_coordinate(value_index)
        return point

    def _get_sequence_index(self, point: Point) -> int:
        grid_index = 0
        for dimension in self.space.dimensions:
            grid_index = grid_index * int(dimension.size) + dimension.coordinate_to_index(point[dimension.name])
        return self._permute_index(grid_index, is_inverse=True)

    def _sample_point(self, sequence_index: int) -> Point:
        random_bits, point = (
            hash_to_int(_MANTISSA_BITS * len(self.space.dimensions), self._search_settings.seed, sequence_index),
            {},
        )
        for dimension in self.space.dimensions:
            random_bits, mantissa = divmod(random_bits, 2**_MANTISSA_BITS)
            point[dimension.name] = dimension.fraction_to_coordinate(mantissa / 2**_MANTISSA_BITS)
        return point

    def _permute_index(self, index: int, is_inverse: bool) -> int:
        """Apply a seeded permutation of the grid to ``index`` in O(1) memory: a cycle-walking Feistel network."""
        if self._search_settings.strategy != "random_search":
            return index
        half_bit_count = max(2, (int(self._space_size).bit_length() + 1) // 2)
        round_indexes = range(_FEISTEL_ROUND_COUNT)
        while True:
            index_halves = list(divmod(index, 1 << half_bit_count))
            for round_index in reversed(round_indexes) if is_inverse else round_indexes:
                half_index = round_index % 2
                index_halves[half_index] ^= hash_to_int(
                    half_bit_count, self._search_settings.seed, round_index, index_halves[1 - half_index]
                )
            index = index_halves[0] << half_bit_count | index_halves[1]
            if index < self._space_size:
                return index


def hash_to_int(bit_count: int, *inputs: object) -> int:
    """Return ``bit_count`` pseudorandom bits that depend only on ``inputs``, in every Python version."""
    digest = hashlib.shake_128(" ".join(map(str, inputs)).encode()).digest(bit_count // 8 + 1)
    return int.from_bytes(digest, "big") % (1 << bit_count)
