"""The read-only subcommands that print to the terminal."""

import json
import shlex
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from hopt.cli.app import EXIT_CODES, JsonOption, StudyArgument, TrialOption, register_subcommand
from hopt.cli.log_reader import LogChunk, LogReader
from hopt.control import exports
from hopt.control.status_format import format_status, format_table, sanitize_text
from hopt.control.study import Study
from hopt.errors import HoptError
from hopt.store.discovery import find_studies

_CLEAR_SCREEN = "\x1b[H\x1b[J"
_MAX_PATH_WIDTH = 30


@register_subcommand("status", examples=["runs/lr", "runs/lr --watch", "runs/lr --check && echo done"])
def print_status(
    study_path: StudyArgument,
    is_json: JsonOption = False,
    should_watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh until the study ends.")] = False,
    should_check: Annotated[
        bool, typer.Option("--check", help="Exit with the study's code: 0 only if it is done.")
    ] = False,
) -> None:
    """Show progress, the best and the running trials, pending jobs, failures and cost."""
    study, is_terminal, previous_summary = Study(study_path), sys.stdout.isatty(), None
    prefix = _CLEAR_SCREEN if should_watch and is_terminal else ""
    for status in study.poll_status() if should_watch else [study.get_status()]:
        summary = status.state, status.trial_counts
        if is_terminal or summary != previous_summary:
            print(prefix + (exports.to_json(status) if is_json else format_status(status)), flush=True)
        previous_summary = summary
    if should_check:
        raise typer.Exit(EXIT_CODES[status.state])


@register_subcommand("ls", examples=["runs", "--json"])
def list_studies(
    directory: Annotated[Path, typer.Argument(metavar="DIRECTORY")] = Path(), is_json: JsonOption = False
) -> None:
    """List the studies under a directory, oldest first."""
    summaries_by_path: dict[str, dict[str, Any]] = {}
    for study_path in find_studies(directory):
        try:
            status = Study(study_path).get_status()
        except HoptError as error:
            print(f"hopt: {error}", file=sys.stderr)
            continue
        best_value = next((trial.value for trial in status.get_best_trials(1)), None)
        created_at = status.store.settings.created_at
        summaries_by_path[str(study_path)] = {**status.to_dict(), "best_value": best_value, "created": created_at}
    summaries_by_path = dict(sorted(summaries_by_path.items(), key=lambda item: item[1]["created"]))
    if is_json:
        print(json.dumps(list(summaries_by_path.values())))
        return
    rows = [
        [
            path if len(path) <= _MAX_PATH_WIDTH else ".." + path[2 - _MAX_PATH_WIDTH :],
            summary["state"],
            f"{summary['counts']['completed']:,}",
            summary["best_value"],
            time.strftime("%Y-%m-%d %H:%M", time.localtime(summary["created"])),
        ]
        for path, summary in summaries_by_path.items()
    ]
    lines = format_table(["study", "state", "completed", "best", "launched"], rows, _MAX_PATH_WIDTH)
    print("\n".join(lines) or f"No study under {directory}.")


@register_subcommand(
    "logs", examples=["runs/lr 7", "runs/lr 7 --attempt 0 --rank 1", "runs/lr --failed", "runs/lr 7 --follow"]
)
def print_logs(
    study_path: StudyArgument,
    trial_argument: Annotated[int | None, typer.Argument(metavar="TRIAL", help="By default, the latest.")] = None,
    attempt_index: Annotated[
        int | None, typer.Option("--attempt", help="The index of one attempt, from 0. By default, all attempts.")
    ] = None,
    rank: Annotated[int | None, typer.Option("--rank", help="By default rank 0, or the rank that failed.")] = None,
    should_follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the trial ends.")] = False,
    should_show_failures: Annotated[
        bool, typer.Option("--failed", help="Print the end of every failed trial's log.")
    ] = False,
    should_show_workers: Annotated[bool, typer.Option("--workers", help="Print the logs of the worker jobs.")] = False,
    is_json: JsonOption = False,
    trial_option: TrialOption = None,
) -> None:
    """Print a trial's output."""
    reader, trial_number = LogReader(Study(study_path)), trial_option if trial_argument is None else trial_argument
    if should_follow:
        chunks = reader.follow_trial_logs(trial_number, attempt_index, rank)
    elif should_show_workers:
        chunks = reader.read_job_logs()
    elif should_show_failures:
        chunks = reader.read_failure_logs()
    else:
        chunks = reader.read_trial_logs(trial_number, attempt_index, rank)
    if is_json:
        print(_format_logs_as_json(chunks))
        return
    previous_title = None
    for title, _, content in chunks:
        sys.stdout.buffer.write((f"==> {title} <==\n".encode() if title != previous_title else b"") + content)
        sys.stdout.buffer.flush()
        previous_title = title
    if previous_title is None:
        print("No trial has failed." if should_show_failures else "Nothing has been written yet.", file=sys.stderr)


def _format_logs_as_json(chunks: Iterable[LogChunk]) -> str:
    contents_by_log: dict[tuple[str, Path], list[bytes]] = {}
    for title, path, content in chunks:
        contents_by_log.setdefault((title, path), []).append(content)
    return json.dumps(
        [
            {"title": title, "path": str(path), "text": b"".join(parts).decode(errors="replace")}
            for (title, path), parts in contents_by_log.items()
        ]
    )


@register_subcommand("best", examples=["runs/lr", "runs/lr --json | jq .checkpoint"])
def print_best_trials(study_path: StudyArgument, is_json: JsonOption = False) -> None:
    """Print the best trial, or the Pareto front, with the command that runs it again on this machine."""
    status = Study(study_path).get_status()
    has_pareto_front = len(status.store.settings.search.directions) > 1
    trials = status.get_best_trials(None if has_pareto_front else 1)
    if not trials:
        print(f"hopt: The study is {status.state}, and has no completed trial with a value.", file=sys.stderr)
        raise typer.Exit(1)
    quoted_path = shlex.quote(str(status.store.path))
    summaries: list[dict[str, Any]] = [
        trial.to_dict() | {"debug": f"hopt debug {quoted_path} {trial.number}"} for trial in trials
    ]
    if is_json:
        print(json.dumps(summaries if has_pareto_front else summaries[0]))
        return
    for summary in summaries:
        print(f"Trial {summary['number']}: {summary['value']}")
        for name, value in summary["params"].items():
            print(sanitize_text(f"  {name} = {value!r}"))
        print(f"Directory:   {summary['dir']}")
        print(f"Checkpoint:  {summary['checkpoint'] or 'none'}")
        print(f"Debug with:  {summary['debug']}")
