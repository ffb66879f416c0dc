"""Notification mails for the first failed trial and for the end of the study. Each mail is sent once."""

from __future__ import annotations

import time
from typing import NamedTuple

from hopt.backends.base import Backend
from hopt.errors import SchedulerError
from hopt.jobs.smtp import send_smtp_mail
from hopt.scheduling.cost import compute_spent_hours
from hopt.search.point_sequence import PointSequence
from hopt.search.ranking import rank_trials
from hopt.store import events
from hopt.store.enums import StudyOutcome, TrialState
from hopt.store.state import StudyState
from hopt.store.store import Store

STALLED_HINT = "Trials remain, but no job is queued or running. Continue with `hopt resume STUDY`."


class MailMessage(NamedTuple):
    key: str  # identifies the mail in the event log
    subject: str
    is_success: bool
    hint: str | None = None


def send_first_failure_mail(store: Store, backend: Backend) -> None:
    """Send the mail for the first failed trial. If sending fails, the mail is retried when the study ends."""
    if message := _build_first_failure_message(store.state):
        _send_mail(store, backend, message, should_use_exit_mail=False)


def send_final_mails(
    store: Store, backend: Backend, is_stalled: bool = False, should_use_exit_mail: bool = True
) -> int | None:
    """Send the due mails of a finished or stalled study.

    With ``should_use_exit_mail``, one mail can be the notification that Slurm sends when the current job exits. In
    that case return the exit status that the job must have, and otherwise None.
    """
    for message in _build_messages(store.state, is_stalled):
        if _send_mail(store, backend, message, should_use_exit_mail):
            send_first_failure_mail(store, backend)
            return int(not message.is_success)
    return None


def has_due_mail(state: StudyState, is_stalled: bool = False) -> bool:
    return any(message.key not in state.claimed_mail_keys for message in _build_messages(state, is_stalled))


def _build_messages(state: StudyState, is_stalled: bool) -> list[MailMessage]:
    return list(filter(None, [_build_final_message(state, is_stalled), _build_first_failure_message(state)]))


def _build_first_failure_message(state: StudyState) -> MailMessage | None:
    settings, trial = state.settings, state.first_failed_trial
    if not (settings.mail.on_fail and trial and trial.state == TrialState.FAILED):
        return None
    subject = f"hopt {settings.name}: trial {trial.number} failed: {(trial.attempts[-1].error or '')[:80]}"
    return MailMessage(f"failure {trial.number} {trial.first_attempt_since_retry}", subject, is_success=False)


def _build_final_message(state: StudyState, is_stalled: bool) -> MailMessage | None:
    settings, trial_counts, is_done = state.settings, state.trial_counts, state.outcome == StudyOutcome.DONE
    status_label = state.outcome or ("stalled" if is_stalled and not state.is_cancelled else None)
    if not (status_label and (settings.mail.on_done or (settings.mail.on_fail and not is_done))):
        return None
    trial_count = len(state.trials) if is_done or settings.search.budget_hours else settings.search.nb_trials
    summary = f"{trial_counts[TrialState.COMPLETED]}/{trial_count} completed"
    for trial_state in (TrialState.STOPPED, TrialState.FAILED, TrialState.CANCELLED):
        summary += f", {trial_counts[trial_state]} {trial_state}" if trial_counts[trial_state] else ""
    hint = None if state.outcome else STALLED_HINT
    return MailMessage(
        f"{status_label} {state.reopen_count}", f"hopt {settings.name} {status_label}: {summary}", is_done, hint
    )


def _send_mail(store: Store, backend: Backend, message: MailMessage, should_use_exit_mail: bool) -> bool:
    """Claim and send ``message``. Return True if it is sent when the current job exits. A failure is only a warning."""
    claim_event, mail_settings = events.build_mail_claimed(message.key), store.settings.mail
    if message.key in store.state.claimed_mail_keys:
        return False
    if not store.commit(lambda state: None if message.key in state.claimed_mail_keys else claim_event):
        return False
    if mail_settings.smtp_server:
        try:
            send_smtp_mail(mail_settings, message.subject, _format_body(store, message))
        except (OSError, ValueError) as error:
            store.add_warning("smtp", f"Mail through {mail_settings.smtp_server} failed: {error}")
        else:
            return False
    try:
        return _send_slurm_mail(backend, message, should_use_exit_mail)
    except SchedulerError as error:
        store.append_event(events.build_mail_released(message.key))
        if store.state.outcome:
            store.add_warning("mail", f"A mail could not be sent from the last worker: {error}")
        return False


def _send_slurm_mail(backend: Backend, message: MailMessage, should_use_exit_mail: bool) -> bool:
    """Send ``message`` through Slurm's job notifications.

    Return True if the mail is sent when the current job exits, and False if a separate job sends it.
    """
    # Imported here, because `hopt status` imports this module and must start quickly.
    from hopt.backends.slurm import mail_transport
    from hopt.backends.slurm.backend import SlurmBackend

    if not isinstance(backend, SlurmBackend):
        raise SchedulerError("Without Slurm, mail needs an SMTP server: set smtp_server.")

    def send_message(is_exit_mail: bool) -> bool:
        if is_exit_mail:
            mail_transport.send_mail_at_exit(backend, message.subject)
        else:
            mail_transport.send_mail_by_job(backend, message.subject, message.is_success)
        return is_exit_mail

    if not should_use_exit_mail:
        return send_message(is_exit_mail=False)
    # On Slurm 24.11 a job that requeued itself during a grace time ends as PREEMPTED, and its exit mail reports that.
    is_first_run = backend.get_allocation().restart_count == 0
    try:
        return send_message(is_exit_mail=is_first_run)
    except SchedulerError:
        return send_message(is_exit_mail=not is_first_run)


def _format_body(store: Store, message: MailMessage) -> str:
    state, point_sequence = store.state, PointSequence(store.settings.search)
    lines = [message.subject, "", f"Study: {store.path}"]
    lines.append(f"Spent: {compute_spent_hours(state, time.time()):.2f} {store.settings.cost_unit}")
    if hint := message.hint or state.failure_reason:
        lines += ["", store.insert_study_path(hint)]
    if best_trials := rank_trials(state, 5):
        lines += ["", "Best trials:"]
        for trial in best_trials:
            values_text = ", ".join(map(str, trial.values or ()))
            lines.append(f"  trial {trial.number}: {values_text}  {point_sequence.get_trial_params(trial)}")
    if failed_trial := state.first_failed_trial:
        lines += ["", f"The first failure, trial {failed_trial.number}:", store.read_trial_error(failed_trial) or ""]
    return "\n".join(lines).encode(errors="replace").decode()
