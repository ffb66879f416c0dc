"""The ``hopt`` command. Each subcommand is a thin layer over ``Study``."""

from __future__ import annotations

import os
import sys

from hopt.errors import HoptError


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _run_subcommand(sys.argv[1:])
    except BrokenPipeError:
        os._exit(0)
    except (HoptError, OSError) as error:
        hint = " Check the path and its permissions." if isinstance(error, OSError) else ""
        print(f"hopt: {error}{hint}", file=sys.stderr)
        sys.exit(2)


def _run_subcommand(arguments: list[str]) -> None:
    # `hopt status STUDY` is the most frequent command. Importing Typer would double its latency, so it is parsed here.
    if len(arguments) == 2 and arguments[0] == "status" and not arguments[1].startswith("-"):
        from hopt.control.status_format import format_status
        from hopt.control.study import Study

        print(format_status(Study(arguments[1]).get_status()), flush=True)
        return
    # Importing a module registers its subcommands, and --help lists them in that order.
    from hopt.cli import write_commands, read_commands, export_commands  # noqa: F401, I001
    from hopt.cli.app import app

    app(prog_name="hopt")
