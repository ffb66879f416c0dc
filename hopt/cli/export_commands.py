"""The subcommands that convert a study to another format: a data file, an HTML report or a dashboard."""

from pathlib import Path
from typing import Annotated

import typer

from hopt.cli.app import JsonOption, StudyArgument, register_subcommand
from hopt.control import exports
from hopt.control.study import Study
from hopt.errors import SettingError, require_extra

OutputOption = Annotated[Path | None, typer.Option("--output", "-o", help="The file to write.")]


@register_subcommand(
    "export", examples=["runs/lr > trials.csv", "runs/lr -o trials.json", "runs/lr -o lr.log --format journal"]
)
def export_trials(
    study_path: StudyArgument,
    file_argument: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="The same as --output.")] = None,
    output_path: OutputOption = None,
    format_name: Annotated[
        str | None, typer.Option("--format", help="csv, json or journal (Optuna's). By default, the file's extension.")
    ] = None,
    is_json: JsonOption = False,
) -> None:
    """Write the trials as CSV, JSON or an Optuna journal."""
    study, format_name = Study(study_path), "json" if is_json else format_name
    if path := output_path or file_argument:
        study.export(path, format_name)
    elif format_name == "json":
        print(exports.to_json(study.get_status()))
    elif format_name in (None, "csv"):
        print(exports.to_csv(study.get_status()), end="")
    else:
        raise SettingError(
            f"Only csv and json can be printed, not {format_name!r}. For a journal, pass a file with --output."
        )


@register_subcommand("report", examples=["runs/lr", "runs/lr -o lr.html"])
def create_report(study_path: StudyArgument, output_path: OutputOption = None) -> None:
    """Write a self-contained HTML page of plots, which opens offline."""
    from hopt.report import write_report

    study = Study(study_path)
    path = output_path or Path(f"{study.path.parent.name}-{study.path.name}.html")
    write_report(study, path)
    print(path)


@register_subcommand("dashboard", examples=["runs/lr --port 8080"])
def serve_dashboard(
    study_path: StudyArgument, port: Annotated[int, typer.Option("--port", min=1, max=65535)] = 8080
) -> None:
    """Serve a copy of the study in optuna-dashboard, on the loopback interface only."""
    study = Study(study_path)
    with require_extra("dashboard"):
        import optuna_dashboard
    from optuna.storages import InMemoryStorage

    exports.to_optuna(study.get_status(), storage := InMemoryStorage())
    print(f"Open http://127.0.0.1:{port}/ on this machine, or through `ssh -L {port}:127.0.0.1:{port}`.", flush=True)
    optuna_dashboard.run_server(storage, host="127.0.0.1", port=port)
