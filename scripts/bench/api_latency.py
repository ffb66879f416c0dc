"""Measures the latency of hopt's subcommands and public API calls on a small and a large input."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

from overhead import BIN_DIRECTORY, create_large_study, measure_process, run_study

from hopt import Experiment, HyperOptArgumentParser, Study
from hopt.store.code_snapshot import create_snapshot

SMALL_SIZE, LARGE_SIZE = 50, 10_000
SUBCOMMANDS = [
    "status --json", "ls", "best", "logs 5", "logs --failed", "export", "export -o out.log", "report -o out.html",
    "clean --dry-run", "scale 2", "retry", "cancel 5", "cancel",
]  # fmt: skip
# The first attempt sends itself SIGTERM near the end of the loop. The second returns the resume latency.
RESUME_TEMPLATE = """
import os, time, torch
def train(hparams, trial):
    start_time = time.monotonic()
    trial.track(state={{}})
    for index, _ in trial.resumable(enumerate(torch.utils.data.DataLoader(torch.zeros({batch_count} * 8), 8, shuffle=True))):
        if trial.resumed:
            return time.monotonic() - start_time
        index == {batch_count} - 5 and os.kill(os.getpid(), 15)
"""


def time_call(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_trial_generation(trial_count):
    def generate_trials():
        parser = HyperOptArgumentParser(strategy="random_search")
        for index in range(10):
            parser.opt_list(f"--p{index}", options=range(10), tunable=True)
        parser.parse_args([]).generate_trials(trial_count)

    return time_call(generate_trials)


def time_experiment_log(row_count):
    experiment = Experiment("logs")

    def log_rows():
        for step in range(row_count):
            experiment.log({"loss": 0.5, "step": step})
        experiment.close()

    return time_call(log_rows)


def time_code_snapshot(source_file_count):
    repository = f"repository {source_file_count}"
    for index in range(source_file_count):
        for relative_path in (
            f"src/m{index // 50}/f{index}.py",
            *(f"data/c{index // 100}/{index}-{copy_index}.jpg" for copy_index in range(5)),
        ):
            (path := Path(repository, relative_path)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text("x = 1\n" * 200)
    return time_call(lambda: create_snapshot([repository], Path(f"snapshot {source_file_count}/0").resolve()))


def time_subcommand(command_line, trial_count):
    subcommand, *arguments = command_line.split()
    return measure_process(BIN_DIRECTORY / "hopt", subcommand, f"study {trial_count}", *arguments, repeat_count=1)[0]


BENCHMARKS = {
    "Parsing and generating N trials": time_trial_generation,
    "Experiment.log, N rows": time_experiment_log,
    "Snapshot, N source and 5 N data files": time_code_snapshot,
    "Resuming after N batches": lambda size: run_study(RESUME_TEMPLATE.format(batch_count=size)).best.value,
    "Study.trials with their params": lambda size: time_call(
        lambda: [trial.params for trial in Study(f"study {size}").trials]
    ),
    "Study.to_dataframe": lambda size: time_call(Study(f"study {size}").to_dataframe),
    "Study.to_optuna": lambda size: time_call(Study(f"study {size}").to_optuna),
    **{f"hopt {command_line}": partial(time_subcommand, command_line) for command_line in SUBCOMMANDS},
}


def main():
    with tempfile.TemporaryDirectory() as directory:
        os.makedirs(f"{directory}/project")
        os.chdir(f"{directory}/project")
        for size in (SMALL_SIZE, LARGE_SIZE):
            create_large_study(f"study {size}", size)
        print(f"{'seconds':40} N = {SMALL_SIZE}  N = {LARGE_SIZE:,}")
        for title, run_benchmark in BENCHMARKS.items():
            print(f"{title:40} {run_benchmark(SMALL_SIZE):6.3f}  {run_benchmark(LARGE_SIZE):6.3f}", flush=True)


if __name__ == "__main__":
    main()
