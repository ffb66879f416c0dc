"""A worker without runners: it uses the real event log and scheduling, and returns each trial's number as its value."""

from pathlib import Path

from hopt.jobs.attempt_end import end_attempt
from hopt.options.search_options import SearchOptions
from hopt.search.space import Range, Space
from hopt.store import events
from hopt.store.enums import AttemptEndCause, JobDisposition, WorkerExitReason
from hopt.store.records import AttemptResult
from hopt.store.settings import StudySettings
from hopt.store.store import Store
from hopt.worker.dispatcher import Dispatcher

SEARCH_SPACE = Space([Range(f"x{index}", 0.0, 1.0) for index in range(6)])


def create_study(path, trial_count, space=SEARCH_SPACE, strategy="random_search", **search_options):
    """Create a study directory at ``path`` without submitting any job, and return the path."""
    (Path(path) / "logs").mkdir(parents=True)
    search = SearchOptions(nb_trials=trial_count, seed=0, **search_options).build_settings(strategy, space)
    StudySettings(name="simulated", id="0", search=search, nb_workers=1000).save(Path(path) / "study.json")
    return Path(path)


class SimulatedWorker:
    """Registers in the study at ``path``. ``worker_id`` is also its job id and its node name."""

    def __init__(self, path, worker_id):
        self.store, self.worker_id = Store(path), worker_id
        self.store.append_event(
            events.build_worker_registered(
                worker_id, worker_id, restart_count=0, nodes=[worker_id], working_directory=str(path), deadline=None
            )
        )
        self.dispatcher = Dispatcher(self.store, self.store.state.workers[worker_id], lambda: False)

    def run_next_trial(self):
        """Run the next trial. Return its number and whether its result was accepted; None if no trial is runnable."""
        if not (attempt := self.dispatcher.claim_trial()):
            return None
        result = AttemptResult(AttemptEndCause.RESULT, [float(attempt.trial_number)])
        return attempt.trial_number, end_attempt(self.store, attempt, result)

    def run_all_trials(self):
        """Run trials until none is runnable, then exit. Return the trial numbers of the accepted results."""
        accepted_trial_numbers = [
            trial_number for trial_number, is_accepted in iter(self.run_next_trial, None) if is_accepted
        ]
        self.record_exit()
        return accepted_trial_numbers

    def record_exit(self):
        """Record this worker's exit, unless another process has already marked it as lost."""
        event = events.build_job_exited(self.worker_id, JobDisposition.RELEASED, WorkerExitReason.IDLE)
        self.store.commit(lambda state: event if self.worker_id in state.active_workers else None)
