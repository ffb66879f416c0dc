"""The pure functions that select a worker's next action and its exit reason."""

import pytest

from hopt.store import events
from hopt.store.enums import AttemptEndCause, JobDisposition, StopReason, TrialState, WorkerExitReason
from hopt.store.records import AttemptResult
from hopt.store.settings import SearchSettings, StudySettings
from hopt.store.state import StudyState
from hopt.worker.exit_policy import WorkerAction, WorkerStatus, choose_next_action, get_exit_reason
from hopt.worker.slots import to_stop_reason

NOW = 100.0


def apply_event(state, event):
    state.apply_event({"time": NOW, **event})


def register_worker(state, worker_id):
    apply_event(state, events.build_worker_registered(worker_id, worker_id, 0, [f"node-{worker_id}"], "/study", None))
    return WorkerStatus(state.workers[worker_id])


@pytest.fixture
def state():
    return StudyState(StudySettings(search=SearchSettings(nb_trials=1), nb_workers=2))


def test_idle_worker_reconciles_once_and_waits_only_for_exiting_peer(state):
    worker, peer = register_worker(state, "a"), register_worker(state, "b")
    assert choose_next_action(state, worker, NOW) == WorkerAction.START_ATTEMPTS
    apply_event(state, events.build_attempt_started("b", 0))
    assert choose_next_action(state, peer._replace(running_attempt_count=1), NOW) == WorkerAction.WAIT
    assert choose_next_action(state, worker, NOW) == WorkerAction.RECONCILE_JOBS
    worker = worker._replace(is_reconciled=True)
    assert choose_next_action(state, worker, NOW) == WorkerAction.EXIT_IDLE
    apply_event(state, events.build_worker_exiting("b", WorkerExitReason.WALLTIME))
    assert choose_next_action(state, worker, NOW) == WorkerAction.WAIT


def test_trial_that_failed_on_node_runs_there_only_if_no_other_node_is_available(state):
    worker = register_worker(state, "a")
    apply_event(state, events.build_attempt_started("a", 0))
    result = AttemptResult(AttemptEndCause.DEVICE_ERROR, suspect_node="node-a")
    apply_event(state, events.build_attempt_ended(state.running_attempts["a", 0], result, TrialState.PAUSED, None))
    assert choose_next_action(state, worker, NOW) == WorkerAction.MIGRATE
    assert choose_next_action(state, worker._replace(is_migration_possible=False), NOW) == WorkerAction.START_ATTEMPTS
    register_worker(state, "b")
    assert choose_next_action(state, worker, NOW) == WorkerAction.EXIT_IDLE


def test_worker_with_outdated_resources_migrates_after_its_attempts_end(state):
    worker = register_worker(state, "a")
    apply_event(state, events.build_study_changed(sbatch_options={"mem": "8G"}))
    assert choose_next_action(state, worker._replace(running_attempt_count=1), NOW) == WorkerAction.WAIT
    assert choose_next_action(state, worker, NOW) == WorkerAction.MIGRATE


def test_walltime_margin_is_ignored_until_first_attempt_starts(state):
    worker, walltime = register_worker(state, "a"), WorkerExitReason.WALLTIME
    assert get_exit_reason(state, worker, walltime, is_exit_urgent=False, now=NOW) is None
    assert get_exit_reason(state, worker, walltime, is_exit_urgent=True, now=NOW) == walltime
    assert get_exit_reason(state, worker._replace(started_attempt_count=1), walltime, False, NOW) == walltime


def test_worker_marked_as_lost_exits_as_superseded(state):
    worker = register_worker(state, "a")
    apply_event(state, events.build_job_exited("a", JobDisposition.RELEASED, WorkerExitReason.NODE_LOSS))
    assert get_exit_reason(state, worker, None, is_exit_urgent=False, now=NOW) == WorkerExitReason.SUPERSEDED


def test_worker_only_exit_reasons_map_to_stop_reasons():
    assert to_stop_reason(WorkerExitReason.NODE_LOSS) == StopReason.PREEMPTION
    assert to_stop_reason(WorkerExitReason.SUPERSEDED) == StopReason.SCALE
