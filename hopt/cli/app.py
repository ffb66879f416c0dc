"""The Typer application, and the parameters and exit codes that its subcommands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

import hopt
from hopt.control.status import StudyPhase

Subcommand = TypeVar("Subcommand", bound=Callable[..., Any])
StudyArgument = Annotated[
    Path, typer.Argument(metavar="STUDY", help="<log_path>/<job_name>, or one of its version_N directories.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
WaitOption = Annotated[bool, typer.Option("--wait", help="Wait until the study ends, and exit with its code.")]
TrialOption = Annotated[int | None, typer.Option("--trial", help="The same as TRIAL.")]
EXIT_CODES = {
    StudyPhase.DONE: 0,
    StudyPhase.FAILED: 1,
    StudyPhase.QUEUED: 3,
    StudyPhase.RUNNING: 3,
    StudyPhase.STALLED: 4,
    StudyPhase.CANCELLED: 5,
}

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=(
        "Exit codes: 0 success; 2 invalid input. With --wait or --check: 0 done, 1 failed, 3 queued or running, 4 "
        "stalled, 5 cancelled."
    ),
)


def register_subcommand(name: str, examples: list[str]) -> Callable[[Subcommand], Subcommand]:
    """Return a decorator that registers ``hopt <name>``. Each of ``examples`` is the arguments of one invocation."""
    example_lines = [f"  hopt {name} {arguments}".rstrip() for arguments in examples]
    return app.command(name, epilog="\b\nExamples:\n" + "\n".join(example_lines))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(hopt.__version__)
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Hyperparameter search on Slurm that survives the walltime and preemption."""
