"""The subcommands that launch jobs, run trials or modify a study."""

import json
from pathlib import Path
from typing import Annotated

import typer

from hopt.cli.app import EXIT_CODES, JsonOption, StudyArgument, TrialOption, WaitOption, register_subcommand
from hopt.control.status_format import format_numbers, format_status, wrap_text
from hopt.control.study import Study
from hopt.errors import HoptError
from hopt.util.formatting import format_count

_MAX_PRINTED_TRIALS = 15


@register_subcommand(
    "run",
    examples=["study.yaml", "study.yaml search.nb_trials=10 cluster.partition=debug --wait", "study.yaml --local"],
)
def run_study(
    study_file: Annotated[Path, typer.Argument(metavar="FILE", help="A study file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of the file's values.")
    ] = None,
    is_dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the sbatch file and the first trials.")] = False,
    is_local: Annotated[bool, typer.Option("--local", help="Run on this machine, and wait.")] = False,
    should_wait: WaitOption = False,
) -> None:
    """Launch the study that a study file describes."""
    from hopt import config

    if study := config.run(study_file, overrides or (), is_dry_run, is_local):
        status = study.get_status()
        if status.store.settings.backend == "local":
            raise typer.Exit(EXIT_CODES[status.state])
        if should_wait:
            _wait_for_study_and_exit(study)


@register_subcommand("cancel", examples=["runs/lr", "runs/lr 7"])
def cancel_study(
    study_path: StudyArgument,
    trial_argument: Annotated[int | None, typer.Argument(metavar="[TRIAL]", help="Cancel only this trial.")] = None,
    trial_option: TrialOption = None,
) -> None:
    """Pause a study's trials and cancel its jobs, or cancel one trial."""
    study, trial_number = Study(study_path), trial_option if trial_argument is None else trial_argument
    if trial_number is None:
        if study.cancel():
            print("Cancelled. Running trials save a checkpoint at their next safe point; `hopt resume` resumes them.")
        else:
            print(f"The study is already {study.state}.")
    elif study.cancel(trial_number):
        print(f"Cancelled trial {trial_number}.")
    else:
        print(f"Trial {trial_number} has already ended or is being cancelled.")


@register_subcommand("resume", examples=["runs/lr"])
def resume_study(study_path: StudyArgument, should_wait: WaitOption = False) -> None:
    """Resume a cancelled or stalled study."""
    study = Study(study_path)
    _print_started_workers(study, study.resume())
    if should_wait:
        _wait_for_study_and_exit(study)


@register_subcommand("retry", examples=["runs/lr", "runs/lr --current-code", "runs/lr 3 7 --memory 48G --time 8:00:00"])
def retry_trials(
    study_path: StudyArgument,
    trial_numbers: Annotated[
        list[int] | None, typer.Argument(metavar="[TRIAL]...", help="By default, every failed trial.")
    ] = None,
    should_snapshot_code: Annotated[
        bool, typer.Option("--current-code", help="Take a new snapshot of the project's code.")
    ] = False,
    should_discard_checkpoints: Annotated[
        bool, typer.Option("--fresh", help="Start from the beginning, not from a checkpoint.")
    ] = False,
    memory: Annotated[str | None, typer.Option("--memory", help="The memory per node, for all later jobs.")] = None,
    job_time: Annotated[str | None, typer.Option("--time", help="The time limit, for all later jobs.")] = None,
    should_wait: WaitOption = False,
) -> None:
    """Run failed trials again, with the same parameters."""
    study = Study(study_path)
    retried_numbers = study.retry(
        trial_numbers or None,
        current_code=should_snapshot_code,
        fresh=should_discard_checkpoints,
        memory=memory,
        job_time=job_time,
    )
    print(
        f"Retrying {format_count(len(retried_numbers), 'trial')}."
        if retried_numbers
        else "There is no failed trial to retry."
    )
    if should_wait:
        _wait_for_study_and_exit(study)


@register_subcommand("extend", examples=["runs/lr --trials 200", "runs/lr --budget-hours 500"])
def extend_study(
    study_path: StudyArgument,
    nb_trials: Annotated[int | None, typer.Option("--trials", "--nb-trials", help="The new total of trials.")] = None,
    budget_hours: Annotated[float | None, typer.Option("--budget-hours", help="The new total budget.")] = None,
    should_wait: WaitOption = False,
) -> None:
    """Increase the number of trials or the budget."""
    study = Study(study_path)
    started_count = study.extend(nb_trials, budget_hours=budget_hours)
    new_totals = [f"{total:g} {unit}" for total, unit in ((nb_trials, "trials"), (budget_hours, "hours")) if total]
    print(f"The study now has {' and '.join(new_totals)}.")
    _print_started_workers(study, started_count)
    if should_wait:
        _wait_for_study_and_exit(study)


@register_subcommand("scale", examples=["runs/lr 16"])
def scale_study(study_path: StudyArgument, nb_workers: Annotated[int, typer.Argument(metavar="WORKERS")]) -> None:
    """Set the number of workers. Surplus workers exit at their trial's next safe point."""
    started_count = Study(study_path).scale(nb_workers)
    print(f"The study now uses up to {format_count(nb_workers, 'worker')}; {started_count} started.")


@register_subcommand("clean", examples=["runs/lr --keep 3", "runs/lr --yes"])
def clean_study(
    study_path: StudyArgument,
    keep_count: Annotated[
        int, typer.Option("--keep", "-k", help="The number of best trials whose checkpoints are kept.")
    ] = 1,
    is_confirmed: Annotated[bool, typer.Option("--yes", "-y", help="Do not prompt for confirmation.")] = False,
    is_dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be freed.")] = False,
) -> None:
    """Remove the checkpoints of all finished trials except the best."""
    study = Study(study_path)
    if not (bytes_by_trial := study.clean(keep_count, dry_run=True)):
        print("There is no checkpoint to remove.")
        return
    print(
        f"This frees {sum(bytes_by_trial.values()) / 1e6:,.1f} MB: the checkpoints of {len(bytes_by_trial):,} of the "
        f"trials ({format_numbers(list(bytes_by_trial), _MAX_PRINTED_TRIALS)})."
    )
    if not is_dry_run and (is_confirmed or _prompt_for_confirmation()):
        print(f"Freed {sum(study.clean(keep_count).values()) / 1e6:,.1f} MB.")


def _prompt_for_confirmation() -> bool:
    try:
        return input("Remove them? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        raise HoptError("Nothing was removed, because stdin provided no confirmation. Add --yes.") from None


@register_subcommand("debug", examples=["runs/lr 7", "runs/lr 7 --no-debugger", "runs/lr 7 --check-resume --steps 50"])
def debug_trial(
    study_path: StudyArgument,
    trial_number: Annotated[int, typer.Argument(metavar="TRIAL")],
    should_debug: Annotated[
        bool, typer.Option("--debugger/--no-debugger", help="Enter pdb at the function's first line, and if it raises.")
    ] = True,
    should_check_resume: Annotated[
        bool,
        typer.Option(
            "--check-resume", help="Run the first steps with and without pauses. Exits with 1 if they differ."
        ),
    ] = False,
    step_count: Annotated[int, typer.Option("--steps", min=2, help="The number of steps for --check-resume.")] = 10,
) -> None:
    """Run one trial again on this machine, with its code, parameters and seed. The study is not modified."""
    from hopt.cli.debug import rerun_trial
    from hopt.cli.resume_check import check_resume

    if should_check_resume:
        raise typer.Exit(check_resume(Study(study_path), trial_number, step_count))
    raise typer.Exit(rerun_trial(Study(study_path), trial_number, should_debug))


@register_subcommand(
    "doctor", examples=["", "study.yaml", "runs/lr", "cluster.partition=gpu cluster.gpus=1 log_path=/scratch/me"]
)
def diagnose_cluster(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE|STUDY] [KEY=VALUE]...", help="The settings to test.")
    ] = None,
    timeout_s: Annotated[float, typer.Option("--timeout", help="Seconds to wait for the job.")] = 900,
    is_json: JsonOption = False,
) -> None:
    """Submit one small job, and report what this site supports. Exits with 1 if a check fails."""
    from hopt.cli.doctor import DiagnosticLevel, run_diagnostics
    from hopt.launch.study_file import load_cluster_settings

    overrides = [argument for argument in arguments or () if "=" in argument and not Path(argument).exists()]
    path = next((Path(argument) for argument in arguments or () if argument not in overrides), None)
    if path and path.is_dir():
        store = Study(path).get_status().store
        settings, log_path = store.settings, store.path.parent
    else:
        settings, log_path = load_cluster_settings(path, overrides)
    results = run_diagnostics(settings, log_path, timeout_s)
    if is_json:
        print(json.dumps([result.to_dict() for result in results]))
    else:
        for result in results:
            print(*wrap_text(f"{result.level:<5} {result.topic}: {result.text} {result.hint}", "", " " * 6), sep="\n")
    raise typer.Exit(int(any(result.level == DiagnosticLevel.FAIL for result in results)))


def _print_started_workers(study: Study, worker_count: int) -> None:
    if worker_count:
        print(f"Started {format_count(worker_count, 'worker')}.")
    else:
        print(f"No new worker is needed. The study is {study.state}.")


def _wait_for_study_and_exit(study: Study) -> None:
    study.wait()
    status = study.get_status()
    print(format_status(status))
    raise typer.Exit(EXIT_CODES[status.state])
