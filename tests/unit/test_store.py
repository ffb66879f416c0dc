"""The event log and the decisions based on it, under arbitrary interleaving, crashes, corruption and a full disk."""

import errno
import json
import os
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_worker import SimulatedWorker, create_study

from hopt import HoptError, Study
from hopt.backends.base import JobPhase, JobStatus
from hopt.jobs.attempt_end import end_attempt
from hopt.jobs.reconciliation import record_lost_job
from hopt.scheduling.trial_selection import decide_study_outcome
from hopt.store import event_log
from hopt.store.enums import AttemptEndCause, WorkerExitReason
from hopt.store.events import build_study_closed
from hopt.store.records import AttemptResult
from hopt.store.store import Store
from hopt.util import files


class SimulatedCrash(BaseException):
    pass


class ThreadInterleaver:
    """Runs threads one file operation at a time, in a given order. A crashed thread performs no further operation."""

    def __init__(self, patch):
        self.crashed_threads, self.errors = set(), []
        self._finished_threads, self._thread_semaphores = set(), {}
        self._scheduler_semaphore = threading.Semaphore(0)
        for module, function_name in [
            (os, "link"),
            (os, "replace"),
            (os, "unlink"),
            (os, "listdir"),
            (os, "mkdir"),
            (event_log, "_read_file"),
        ]:
            patch.setattr(module, function_name, self._wrap_operation(getattr(module, function_name)))
        patch.setattr(os, "fsync", self._wrap_operation(lambda descriptor: None))
        for module in (files, event_log):
            patch.setattr(module, "open", self._wrap_operation(open), raising=False)

    def _wrap_operation(self, operation):
        def run_when_scheduled(*args, **kwargs):
            thread_name = threading.current_thread().name
            if thread_name in self._thread_semaphores:
                if thread_name not in self.crashed_threads:
                    self._scheduler_semaphore.release()
                    self._thread_semaphores[thread_name].acquire()
                if thread_name in self.crashed_threads:
                    raise SimulatedCrash
            return operation(*args, **kwargs)

        return run_when_scheduled

    def start_thread(self, thread_name, target):
        def run_target():
            try:
                target()
            except SimulatedCrash:
                pass
            except BaseException as error:
                self.errors.append(error)
            self._finished_threads.add(thread_name)
            self._scheduler_semaphore.release()

        self._thread_semaphores[thread_name] = threading.Semaphore(0)
        threading.Thread(target=run_target, name=thread_name, daemon=True).start()
        self._scheduler_semaphore.acquire()

    def advance_thread(self, thread_name, operation_count):
        for _ in range(operation_count):
            if thread_name not in self._finished_threads:
                self._thread_semaphores[thread_name].release()
                self._scheduler_semaphore.acquire()


def mark_worker_as_lost(study_path, worker_id):
    store = Store(study_path)
    if worker_id in store.state.active_workers:
        record_lost_job(store, store.state.jobs[worker_id], JobStatus(JobPhase.ENDED, WorkerExitReason.PREEMPTION))


def build_closed_event(state):
    decision = decide_study_outcome(state, time.time())
    return build_study_closed(*decision) if decision else None


def read_events(study_path):
    events = []
    event_log.EventLog(study_path / "events", events.append).refresh()
    return events


def run_worker(study_path, worker_id):
    return SimulatedWorker(study_path, worker_id).run_all_trials()


# Each step has an action, a thread index, and the number of file operations that the thread then performs.
SCHEDULE_STEPS = st.tuples(
    st.sampled_from(["run"] * 8 + ["crash", "mark as lost"]), st.integers(0, 7), st.integers(1, 9)
)


@settings(max_examples=150)
@given(st.lists(SCHEDULE_STEPS, min_size=20, max_size=120))
def test_store_under_any_interleaving_records_one_result_per_trial(schedule):
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setattr(event_log, "SEGMENT_SIZE", 4)
        patch.setattr(event_log, "SHARD_SIZE", 8)
        study_path, interleaver, accepted_trial_numbers = create_study(directory, 7), ThreadInterleaver(patch), []

        def run_trials(worker_id):
            worker = SimulatedWorker(study_path, worker_id)
            accepted_trial_numbers.extend(
                trial_number for trial_number, is_accepted in iter(worker.run_next_trial, None) if is_accepted
            )
            worker.store.commit(build_closed_event)

        thread_names = ["a", "b", "c"]
        for thread_name in thread_names:
            interleaver.start_thread(thread_name, lambda thread_name=thread_name: run_trials(thread_name))
        for action, thread_index, operation_count in schedule:
            thread_name = thread_names[thread_index % len(thread_names)]
            if action == "mark as lost":  # This may be a false positive: the worker may only be suspended.
                thread_names.append(f"reconciler {len(thread_names)}")
                interleaver.start_thread(
                    thread_names[-1], lambda thread_name=thread_name: mark_worker_as_lost(study_path, thread_name)
                )
            elif action == "crash":
                interleaver.crashed_threads.add(thread_name)
            interleaver.advance_thread(thread_name, operation_count)
        for thread_name in thread_names:
            interleaver.advance_thread(thread_name, 10_000)
        assert not interleaver.errors
        for thread_name in thread_names:
            mark_worker_as_lost(study_path, thread_name)
        run_trials("last")

        events, state = read_events(study_path), Store(study_path).state
        result_counts = Counter(event["trial"] for event in events if event.get("cause") == "result")
        assert result_counts == Counter(range(7))
        assert len(accepted_trial_numbers) == len(set(accepted_trial_numbers))
        assert [trial.values for trial in state.trials] == [[trial_number] for trial_number in range(7)]
        assert [event["type"] for event in events].count("closed") == 1 and not state.warnings


def test_store_with_32_processes_assigns_each_trial_once(tmp_path):
    create_study(tmp_path, 1500)
    with ProcessPoolExecutor(32) as pool:
        trial_numbers_by_worker = list(pool.map(run_worker, [tmp_path] * 32, map(str, range(32))))
    assert sorted(trial_number for trial_numbers in trial_numbers_by_worker for trial_number in trial_numbers) == list(
        range(1500)
    )
    inodes = {path.stat().st_ino for path in (tmp_path / "events").rglob("*")}
    assert len(inodes) < 200


@pytest.mark.parametrize(
    "corrupt_content",
    [b"", b'{"time":1,"ty', b"\0" * 60, b"[1]\n", None],
    ids=["empty", "truncated", "zeroed", "not an object", "deleted"],
)
@pytest.mark.parametrize("event_index", range(2, 10))
def test_store_with_corrupt_event_warns_and_misattributes_no_result(tmp_path, event_index, corrupt_content):
    create_study(tmp_path, 6)
    workers = [SimulatedWorker(tmp_path, "a"), SimulatedWorker(tmp_path, "b")]
    for _ in range(3):
        attempts = [(worker, worker.dispatcher.claim_trial()) for worker in workers]
        for worker, attempt in reversed(attempts):
            end_attempt(worker.store, attempt, AttemptResult(AttemptEndCause.RESULT, [float(attempt.trial_number)]))
    for worker in workers:
        worker.run_all_trials()
    lost_event = read_events(tmp_path)[event_index]
    event_path = tmp_path / "events/0" / str(event_index)
    if corrupt_content is None:
        event_path.unlink()
    else:
        event_path.write_bytes(corrupt_content)
    state = Store(tmp_path).state
    assert f"Event {event_index} of the log is corrupt" in state.warnings["damaged"]
    lost_trial_numbers = [lost_event["trial"]] if lost_event["type"] == "ended" else []
    expected_values = [None if trial_number in lost_trial_numbers else [trial_number] for trial_number in range(6)]
    assert [trial.values for trial in state.trials] == expected_values
    assert run_worker(tmp_path, "c") == lost_trial_numbers


def test_store_with_duplicated_record_applies_it_once(tmp_path):
    run_worker(create_study(tmp_path, 2), "a")
    event_path = tmp_path / "events/0/1"
    event_path.write_bytes(event_path.read_bytes() * 2)
    assert [trial.values for trial in Store(tmp_path).state.trials] == [[0], [1]]


def test_commit_with_retransmitted_nfs_link_succeeds(tmp_path, monkeypatch):
    def link_and_raise_file_exists_error(source, target, link=os.link):
        """NFS reports EEXIST for a successful link if the reply is lost and the client retransmits."""
        link(source, target)
        raise FileExistsError

    create_study(tmp_path, 3)
    monkeypatch.setattr(os, "link", link_and_raise_file_exists_error)
    assert run_worker(tmp_path, "a") == [0, 1, 2]


def test_commit_on_full_disk_leaves_log_unchanged(tmp_path, monkeypatch):
    def raise_no_space_error(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    worker = SimulatedWorker(create_study(tmp_path, 2), "a")
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "fsync", raise_no_space_error)
        worker.run_next_trial()
    assert os.listdir(tmp_path / "events/0") == ["0"]
    assert worker.run_all_trials() == [0, 1]


def test_study_copied_without_hard_links_stays_small_and_has_same_events(tmp_path):
    run_worker(create_study(tmp_path / "a", 300), "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert read_events(tmp_path / "b") == read_events(tmp_path / "a")
    assert sum(path.stat().st_size for path in (tmp_path / "b").rglob("*") if path.is_file()) < 100_000


def test_study_with_newer_format_is_rejected(tmp_path):
    settings_path = create_study(tmp_path, 1) / "study.json"
    settings_path.write_text(json.dumps({"format": 2}))
    with pytest.raises(HoptError, match=r"format 2.*Upgrade hopt"):
        Study(tmp_path)


def test_version_directories_created_concurrently_are_distinct(tmp_path):
    with ProcessPoolExecutor(16) as pool:
        assert sorted(pool.map(files.create_version_directory, [tmp_path] * 64)) == list(range(64))
