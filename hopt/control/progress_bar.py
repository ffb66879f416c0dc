"""The progress display of ``Study.wait``."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hopt.control.status import StudyStatus
from hopt.control.status_format import format_trial_counts


@contextmanager
def open_progress_bar() -> Iterator[Callable[[StudyStatus], None]]:
    """Yield a function that updates the bar. Outside a terminal or a notebook, it prints one line for every 10%."""
    if not sys.stderr.isatty() and "ipykernel" not in sys.modules:
        printed_deciles = {0}

        def print_progress(status: StudyStatus) -> None:
            if (decile := int(10 * status.progress)) not in printed_deciles:
                printed_deciles.add(decile)
                print(f"{status.progress:4.0%}  {format_trial_counts(status)}", file=sys.stderr, flush=True)

        yield print_progress
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = BarColumn(20), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as progress:
        task_id = progress.add_task("", total=1)
        yield lambda status: progress.update(
            task_id, completed=status.progress, description=format_trial_counts(status) or status.state.value
        )
