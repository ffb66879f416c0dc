"""Enums, events and messages: their stored values, and decisions that do not depend on message text."""

import json
import pickle
import time

import pytest

from hopt import HoptError
from hopt.protocol import messages
from hopt.protocol.attempt_spec import AttemptSpec, RankOutcome
from hopt.scheduling.trial_selection import get_abort_reason
from hopt.store import events
from hopt.store.enums import AttemptEndCause, Capability, ErrorKind, StopReason, TrialState
from hopt.store.records import AttemptResult, IntermediateResult
from hopt.store.settings import SearchSettings, StudySettings
from hopt.store.state import StudyState


def create_state():
    return StudyState(StudySettings(search=SearchSettings(nb_trials=10)))


def apply_stored_event(state, event):
    state.apply_event(json.loads(json.dumps({"time": time.time(), **event})))


def test_enum_member_prints_and_pickles_as_plain_string():
    assert f"{TrialState.PAUSED} {TrialState.PAUSED!s} {TrialState.PAUSED:>7}" == "paused paused  paused"
    assert b"hopt" not in pickle.dumps(TrialState.PAUSED)
    assert type(pickle.loads(pickle.dumps(TrialState.PAUSED))) is str


def test_unknown_event_type_raises_hopt_error():
    with pytest.raises(HoptError, match=r"unknown type 'unknown_event'.*Upgrade hopt"):
        apply_stored_event(create_state(), {"type": "unknown_event"})


@pytest.mark.parametrize(
    ("error", "error_kind", "should_abort"),
    [
        ("any wording", ErrorKind.DIVERGED, False),
        ("Its value is not a finite number: nan.", None, False),  # Older events have no error_kind.
        ("ValueError: not a finite number", None, True),
    ],
)
def test_five_failures_abort_study_unless_diverged(error, error_kind, should_abort):
    state = create_state()
    for sequence_number in range(5):
        apply_stored_event(state, events.build_attempt_started("worker", sequence_number))
        attempt = state.running_attempts["worker", sequence_number]
        result = AttemptResult(AttemptEndCause.RESULT, error=error, error_kind=error_kind)
        apply_stored_event(state, events.build_attempt_ended(attempt, result, TrialState.FAILED, None))
    assert bool(get_abort_reason(state)) == should_abort


def test_changed_event_updates_settings_and_only_resources_increment_version():
    state = create_state()
    apply_stored_event(state, events.build_study_changed(nb_trials=20, budget_hours=5.0, nb_workers=3))
    settings = state.settings
    assert (settings.search.nb_trials, settings.search.budget_hours, settings.nb_workers) == (20, 5.0, 3)
    assert state.settings_version == 0
    apply_stored_event(state, events.build_study_changed(sbatch_options={"mem": "8G"}))
    assert (state.settings.resources.options, state.settings.nb_workers) == ({"mem": "8G"}, 3)
    assert state.settings_version == 1


@pytest.mark.parametrize(
    "message",
    [
        messages.StartAttempt(AttemptSpec("/s", 1, {"x": 2}, ["a"], [1], 2, 3, "t", capabilities=list(Capability))),
        messages.StopRequest(1, StopReason.PREEMPTION),
        messages.ReportDecision(1, None),
        messages.Report(1, IntermediateResult(3, None, 0.5, 0.1), 0),
        messages.AttemptExited(1, 0, RankOutcome(AttemptEndCause.RESULT, None, "e", ErrorKind.DIVERGED), 5.0),
        messages.SuggestionRequest(),
    ],
    ids=lambda message: type(message).__name__,
)
def test_message_split_across_reads_decodes_with_original_types(message):
    decoder, encoded_message = messages.MessageDecoder(), messages.encode_message(message)
    assert decoder.decode_messages(encoded_message[:10]) == []
    assert repr(decoder.decode_messages(encoded_message[10:])) == repr([message])


@pytest.mark.parametrize(
    "line", [b"srun: error", b"@hopt {}", b"@hopt 1", b'@hopt ["StopRequest",1,"x"]', b"@hopt [[]]"]
)
def test_non_message_line_decodes_as_raw_output(line):
    assert repr(messages.decode_message(line)) == repr(messages.RawOutput(line.decode()))
