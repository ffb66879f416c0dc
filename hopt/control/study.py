"""``Study``: a handle to a study directory, for any process that can read it."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hopt.backends import create_backend
from hopt.backends.base import JobStatus, get_poll_interval_s
from hopt.control import cleanup, exports, operations
from hopt.control.progress_bar import open_progress_bar
from hopt.control.status import StudyPhase, StudyStatus
from hopt.control.status_format import format_status
from hopt.control.views import TrialView, get_trial_record
from hopt.errors import HoptError, SchedulerError
from hopt.jobs.mail import send_final_mails
from hopt.jobs.reconciliation import reconcile_jobs
from hopt.jobs.submission import submit_missing_workers
from hopt.search.point_sequence import PointSequence
from hopt.store.discovery import find_study
from hopt.store.store import Store

if TYPE_CHECKING:
    import optuna
    import pandas

_MAX_QUERY_AGE_S = 5.0
_LOCAL_QUERY_INTERVAL_S = 0.5


class Study:
    """The study at ``path``: ``<log_path>/<job_name>/version_N``, or ``<log_path>/<job_name>`` for the newest version.

    Every attribute reflects the study's current state. Reading requires neither Slurm nor write permission.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        #: The study directory.
        self.path: Path = find_study(os.fspath(path))
        self._store = Store(self.path)
        self._job_statuses: dict[str, JobStatus] = {}
        self._queried_at = -math.inf

    @property
    def state(self) -> str:
        """``queued``, ``running``, ``done``, ``failed``, ``cancelled`` or ``stalled`` (unfinished, with no jobs)."""
        return self.get_status().state.value

    @property
    def trials(self) -> list[TrialView]:
        """Every trial that has started, ordered by number."""
        return self.get_status().trials

    @property
    def best(self) -> TrialView | None:
        """The best completed trial; None until a completed trial has a value."""
        if len(self._store.settings.search.directions) > 1:
            raise HoptError(
                "A study with several objectives has no single best trial. study.best_trials is the Pareto front."
            )
        return next(iter(self.get_status(math.inf).get_best_trials(1)), None)

    @property
    def best_trials(self) -> list[TrialView]:
        """The completed trials, best first. With several objectives, the Pareto front."""
        return self.get_status(math.inf).get_best_trials()

    def trial(self, number: int) -> TrialView:
        """Return the trial with this ``number``."""
        status = self.get_status(get_poll_interval_s())
        return status.create_view(get_trial_record(self._store.state, number))

    def get_status(self, max_age_s: float = _MAX_QUERY_AGE_S) -> StudyStatus:
        """Return the current status. The scheduler is queried if the last query is older than ``max_age_s``."""
        state = self._store.refresh()
        if time.monotonic() - self._queried_at > max_age_s and (state.active_workers or not state.outcome):
            self._job_statuses = create_backend(self._store).query_job_statuses(state.live_jobs)
            self._queried_at = time.monotonic()
            self._store.refresh()  # a job that has ended may have recorded its exit during the query
        return StudyStatus(self._store, self._points, self._job_statuses)

    def poll_status(self, interval_s: float = 1.0, initial_query_interval_s: float = math.inf) -> Iterator[StudyStatus]:
        """Yield the status every ``interval_s`` until the study has ended and its workers have exited.

        The interval between queries to Slurm doubles from ``initial_query_interval_s`` up to the poll interval.
        """
        is_slurm = self._store.settings.backend == "slurm"
        query_interval_s = initial_query_interval_s if is_slurm else _LOCAL_QUERY_INTERVAL_S
        while True:
            previous_query_time = self._queried_at
            yield (status := self.get_status(min(query_interval_s, get_poll_interval_s())))
            if not status.is_active and not status.live_workers:
                return
            if is_slurm and self._queried_at != previous_query_time:
                query_interval_s *= 2
            time.sleep(interval_s)

    def wait(self, timeout: float | None = None) -> str:
        """Show a progress bar until the study ends or ``timeout`` seconds have passed, and return ``state``."""
        started_at = time.monotonic()
        interval_s = 0.05 if self._store.settings.backend == "local" else 0.25
        with open_progress_bar() as update_progress:
            for status in self.poll_status(interval_s, _MAX_QUERY_AGE_S / 2):
                update_progress(status)
                if _is_replaying_script() or (timeout is not None and time.monotonic() - started_at >= timeout):
                    break
        return self.state

    def supervise_local_workers(self) -> None:
        """Wait for a local study, replacing workers that die and cancelling on Ctrl-C, then print its status."""
        backend = create_backend(self._store)
        try:
            while self.wait() == StudyPhase.STALLED:
                reconcile_jobs(self._store, backend)
                with suppress(SchedulerError):
                    if submit_missing_workers(self._store, backend):
                        continue
                send_final_mails(self._store, backend, is_stalled=True, should_use_exit_mail=False)
                break
        except KeyboardInterrupt:
            print("Pausing the trials at their next safe point...", flush=True)
            self.cancel()
            self.wait()
            raise SystemExit(130) from None
        finally:
            print(format_status(self.get_status()), flush=True)

    def cancel(self, trial: int | None = None) -> bool:
        """Pause the trials and cancel the jobs until ``resume`` is called, or cancel only trial number ``trial``.

        Returns False if the study or the trial had already ended.
        """
        if not self._prepare_operation():
            return False
        return operations.cancel_study(self._store) if trial is None else operations.cancel_trial(self._store, trial)

    def resume(self) -> int:
        """Resume a cancelled or stalled study. Returns the number of workers started."""
        return operations.resume_study(self._store) if self._prepare_operation() else 0

    def retry(
        self,
        trials: Iterable[int] | None = None,
        *,
        current_code: bool = False,
        fresh: bool = False,
        memory: int | str | None = None,
        job_time: int | str | None = None,
    ) -> list[int]:
        """Run ``trials`` again, by default all failed trials, and return their numbers.

        ``current_code`` creates a new code snapshot, for the retried and the unstarted trials. ``memory`` and
        ``job_time`` apply to the rest of the study. A trial resumes from its checkpoint unless ``fresh`` is true.
        """
        if not self._prepare_operation():
            return []
        return operations.retry_trials(self._store, trials, current_code, fresh, {"mem": memory, "time": job_time})

    def extend(self, nb_trials: int | None = None, *, budget_hours: float | None = None) -> int:
        """Increase ``nb_trials`` or ``budget_hours`` to a new total. Returns the number of workers started."""
        return operations.extend_study(self._store, nb_trials, budget_hours) if self._prepare_operation() else 0

    def scale(self, nb_workers: int) -> int:
        """Set the worker count to ``nb_workers``. Returns the number of workers started.

        Surplus workers exit at their next safe point.
        """
        return operations.scale_study(self._store, nb_workers) if self._prepare_operation() else 0

    def clean(self, keep: int = 1, dry_run: bool = False) -> dict[int, int]:
        """Delete the checkpoints of all finished trials except the best ``keep``. Returns the bytes freed, by trial."""
        return cleanup.delete_checkpoints(self._store, keep, dry_run or _is_replaying_script())

    def to_dataframe(self) -> pandas.DataFrame:
        """Return one row for each trial. Requires pandas."""
        return exports.to_dataframe(self.get_status())

    def to_optuna(self) -> optuna.Study:
        """Return a copy as an in-memory Optuna study, with the learning curves."""
        return exports.to_optuna(self.get_status())

    def export(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write the trials to ``path``.

        ``format`` is ``csv``, ``json`` or ``journal`` (Optuna's). By default, the extension of ``path`` selects it.
        """
        exports.write_export(self.get_status(), Path(path), format)

    @cached_property
    def _points(self) -> PointSequence:
        return PointSequence(self._store.settings.search)

    def _prepare_operation(self) -> bool:
        """Invalidate the cached job statuses. Return False in an attempt, which must not repeat the operation."""
        if _is_replaying_script():
            return False
        self._job_statuses, self._queried_at = {}, -math.inf
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Study, (self.path,)

    def __repr__(self) -> str:
        return f"Study({str(self.path)!r})"

    def _repr_html_(self) -> str:
        return exports.to_html(self.get_status())


def _is_replaying_script() -> bool:
    """Whether this process is an attempt that is re-executing the part of the script that the launcher has run."""
    if "HOPT_ATTEMPT" not in os.environ:
        return False
    from hopt.trial.context import is_replaying_script

    return is_replaying_script()
