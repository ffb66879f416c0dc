"""test-tube's local process pools, as studies on the local backend that return their function's return values."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hopt.errors import HoptError, SettingError
from hopt.launch.optimize_call import OptimizeCall
from hopt.launch.program_inspection import get_default_job_name
from hopt.launch.script_reentry import handle_optimize_call
from hopt.launch.study_spec import DEFAULT_LOG_PATH, ProgramResolver, StudySpec
from hopt.options.cluster_options import ClusterOptions
from hopt.options.search_options import SearchOptions
from hopt.search.point_sequence import PointSequence
from hopt.search.space import Space
from hopt.store.enums import TrialState
from hopt.store.store import Store
from hopt.util.validation import parse_int


class PoolResult(NamedTuple):
    trial_number: int
    params: dict[str, Any]
    return_value: Any  # None if the trial failed


def run_local_pool(
    call: OptimizeCall,
    nb_trials: int | None,
    nb_workers: int | None,
    gpu_ids: Sequence[str] | None,
    should_raise: bool = False,
) -> list[PoolResult]:
    """Run ``call`` as a local study.

    With ``should_raise``, a failed trial raises ``HoptError`` after all trials have finished.
    """
    job_name = get_default_job_name()

    def build_spec(resolve_program: ProgramResolver) -> StudySpec:
        if gpu_ids is not None and (isinstance(gpu_ids, str) or not gpu_ids):
            raise SettingError(f"gpu_ids must be a list such as ['0', '1,2'], not {gpu_ids!r}.")
        gpus = list(map(str, gpu_ids or ()))
        worker_count = min(parse_int("nb_workers", nb_workers or len(gpus), 1), len(gpus) or sys.maxsize)
        cluster = ClusterOptions(backend="local", gpus=len(gpus[0].split(",")) if gpus else None)
        search = SearchOptions(nb_trials, worker_count, should_abort_on_failures=False)
        return StudySpec(
            job_name, DEFAULT_LOG_PATH, cluster, search, call.strategy, call.space, resolve_program, gpu_ids=gpus
        )

    study = handle_optimize_call(replace(call, should_store_return_value=True), job_name, DEFAULT_LOG_PATH, build_spec)
    return _read_results(Store(study.path), call.space, should_raise) if study else []


def _read_results(store: Store, space: Space, should_raise: bool) -> list[PoolResult]:
    if not store.state.outcome:
        raise HoptError(store.insert_study_path("The study was cancelled or has stalled. See `hopt status STUDY`."))
    points, results = PointSequence(store.settings.search), []
    for trial in store.state.trials:
        path = store.get_trial_directory(trial.number).return_value_path
        if should_raise and trial.state == TrialState.FAILED and not path.exists():
            raise HoptError(
                f"Trial {trial.number} failed; the other trials' results are in {store.path}.\n"
                f"{store.read_trial_error(trial)}"
            )
        params = space.point_to_params(points.get_trial_point(trial))  # the original objects, not their JSON form
        results.append(PoolResult(trial.number, params, pickle.loads(path.read_bytes()) if path.exists() else None))
    return results
