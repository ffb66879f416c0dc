"""Adapters that give hopt and its peers the optimizer interface of ``curve_replay.simulate_search``."""

import datetime
import math

import numpy as np
import optuna

from hopt.options.search_options import SearchOptions
from hopt.scheduling import early_stopping
from hopt.scheduling.retry_policy import decide_attempt_end
from hopt.scheduling.trial_selection import NEW_TRIAL, has_unstarted_trials, select_next_trial
from hopt.search.optuna_adapter import OptunaAdapter
from hopt.search.optuna_conversion import OptunaConverter
from hopt.search.optuna_objects import create_default_sampler
from hopt.search.ranking import rank_trials
from hopt.search.space import Range, Space
from hopt.store import events
from hopt.store.enums import AttemptEndCause, ErrorKind, JobDisposition, WorkerExitReason
from hopt.store.records import AttemptResult, IntermediateResult
from hopt.store.settings import StudySettings
from hopt.store.state import StudyState

optuna.logging.set_verbosity(optuna.logging.ERROR)
SECONDS_PER_HOUR = 3600  # Simulated time is scaled so that the mean trial duration is one hour.
SYNE_TUNE_TRIALS_PER_REFIT = 10  # With Syne Tune's default of one refit per trial, a study runs for several minutes.


class HoptOptimizer:
    """Uses hopt's real state, scheduling and sampler. Only the clock and the trials are simulated."""

    def __init__(self, space, seed, sampler=None, **search_options):
        search = SearchOptions(seed=seed, **search_options).build_settings("optuna", space)
        self.state = StudyState(StudySettings(search=search))
        self.adapter = OptunaAdapter(self.state, sampler or create_default_sampler(search, seed), None)
        self.best_values, self.attempt_count = {}, 0

    def select_trial(self, worker_index, now):
        worker_id = str(worker_index)
        if worker_id not in self.state.workers:
            event = events.build_worker_registered(
                worker_id, worker_id, restart_count=0, nodes=[], working_directory="", deadline=None
            )
            self._apply_event(event, now)
        trial_number = select_next_trial(self.state, now * SECONDS_PER_HOUR)
        if trial_number is None:
            self._apply_event(events.build_job_exited(worker_id, JobDisposition.RELEASED, WorkerExitReason.IDLE), now)
            return None
        self.attempt_count += 1
        if trial_number != NEW_TRIAL:
            self._apply_event(events.build_attempt_started(worker_id, self.attempt_count, trial_number), now)
            return trial_number
        point, system_attrs = self.adapter.suggest_params()
        event = events.build_attempt_started(worker_id, self.attempt_count, point=point, system_attrs=system_attrs)
        self._apply_event(event, now)
        return np.array(list(point.values()))

    def report_value(self, trial_number, step, planned_step_count, value, now):
        trial = self.state.trials[trial_number]
        self.best_values[trial_number] = min(self.best_values.get(trial_number, math.inf), value)
        if not math.isfinite(value):
            result = AttemptResult(
                AttemptEndCause.RESULT, error=f"The value is {value}.", error_kind=ErrorKind.DIVERGED
            )
        elif step == planned_step_count:
            result = AttemptResult(AttemptEndCause.RESULT, [value])
        elif stop_reason := self._evaluate_report(trial, step, step / planned_step_count, value, now):
            result = AttemptResult(stop_reason.end_cause)
        else:
            return True
        self._apply_event(decide_attempt_end(self.state, trial.attempts[-1], result), now)
        self._apply_event(events.build_trials_dropped(early_stopping.find_unpromotable_trials(self.state)), now)
        return False

    def get_best_trial_value(self):
        """Return the value of the trial that ``study.best`` would return."""
        return next((trial.values[0] for trial in rank_trials(self.state, 1)), math.inf)

    def _evaluate_report(self, trial, step, progress, value, now):
        """Record ``value`` if ``progress`` reaches a new rung, and return the StopReason if ``trial`` must stop."""
        state = self.state
        rung_count = early_stopping.count_reached_rungs(state.settings.search, progress, step)
        if rung_count <= len(trial.rung_results):
            return None
        result = IntermediateResult(step, value, self.best_values[trial.number], progress)
        self._apply_event(events.build_result_reported(trial.attempts[-1], result, rung_count - 1), now)
        return early_stopping.evaluate_report(
            state, trial, is_pausable=True, has_unstarted_trials=has_unstarted_trials(state), now=now * SECONDS_PER_HOUR
        )

    def _apply_event(self, event, now):
        self.state.apply_event({"time": now * SECONDS_PER_HOUR, **event})


class RandomOptimizer:
    """Random search without early stopping."""

    def __init__(self, task, seed):
        self.rng, self.parameter_count = np.random.default_rng(seed), len(task.parameter_names)

    def select_trial(self, worker_index, now):
        return self.rng.random(self.parameter_count)

    def report_value(self, trial_number, step, planned_step_count, value, now):
        return True


class OptunaOptimizer:
    """TPE with ``pruner``. A completed trial's value is its best report, and a diverged trial is pruned."""

    def __init__(self, space, seed, pruner):
        # HyperbandPruner derives its brackets from the study name, so the name depends on the seed.
        self.study = optuna.create_study(
            study_name=f"s{seed}", sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner
        )
        self.converter, self.trials, self.best_values = OptunaConverter(space), [], {}

    def select_trial(self, worker_index, now):
        self.trials.append(self.study.ask(self.converter.distributions))
        return np.array(list(self.converter.to_point(self.trials[-1].params).values()))

    def report_value(self, trial_number, step, planned_step_count, value, now):
        trial = self.trials[trial_number]
        trial.report(value, step)
        self.best_values[trial_number] = min(self.best_values.get(trial_number, math.inf), value)
        if step == planned_step_count and math.isfinite(value):
            self.study.tell(trial, self.best_values[trial_number])
        elif not math.isfinite(value) or trial.should_prune():
            self.study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            return True
        return False


class SyneTuneOptimizer:
    """Syne Tune's ASHACQR. Its regressor rejects NaN, so a diverged trial reports the worst value so far."""

    def __init__(self, task, seed):
        from syne_tune.config_space import uniform
        from syne_tune.optimizer.baselines import ASHACQR

        np.random.seed(seed)  # Syne Tune's Thompson sampling uses NumPy's global generator.
        space = {name: uniform(0, 1) for name in task.parameter_names}
        self.scheduler = ASHACQR(
            space, metric="y", time_attr="step", max_t=max(task.planned_step_counts), random_seed=seed
        )
        self.scheduler.searcher.update_frequency = SYNE_TUNE_TRIALS_PER_REFIT
        self.parameter_names, self.trials, self.worst_value = task.parameter_names, [], -math.inf

    def select_trial(self, worker_index, now):
        from syne_tune.backend.trial_status import Trial

        config = self.scheduler.suggest().config
        self.trials.append(Trial(len(self.trials), config, datetime.datetime.now()))
        self.scheduler.on_trial_add(self.trials[-1])
        return np.array([config[name] for name in self.parameter_names])

    def report_value(self, trial_number, step, planned_step_count, value, now):
        trial, has_diverged = self.trials[trial_number], not math.isfinite(value)
        if has_diverged and self.worst_value == -math.inf:
            self.scheduler.on_trial_error(trial)
            return False
        self.worst_value = self.worst_value if has_diverged else max(self.worst_value, value)
        result = {"y": self.worst_value if has_diverged else value, "step": step}
        decision = self.scheduler.on_trial_result(trial, result)
        if step == planned_step_count and not has_diverged:
            self.scheduler.on_trial_complete(trial, result)
        elif has_diverged or decision != "CONTINUE":
            self.scheduler.on_trial_remove(trial)
        else:
            return True
        return False


def create_unit_cube(parameter_names):
    return Space([Range(name, 0.0, 1.0) for name in parameter_names])
