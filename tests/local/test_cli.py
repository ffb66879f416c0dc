"""The subcommands, run through the installed ``hopt`` command."""

import csv
import io
import json
import os
import re
import shutil
import subprocess
import urllib.request
from contextlib import suppress

import optuna
import pytest
from project import find_free_port
from slurm_test_cluster import wait_until

STRINGS_TO_ESCAPE = ["=1+1", "<img src=x onerror=console.error(1)></script>", "\x1b[2J" + "w" * 200, "-2"]


@pytest.fixture
def study(local_project):
    """A finished study with 11 completed trials and one failed trial."""
    program = """
    def train(hparams, trial):
        print("hello from", trial.number)
        (trial.dir / "checkpoint.pt").write_text("written by the user")
        trial.track(state={"weights": [hparams.x] * 100})
        for step in trial.resumable(range(3)):
            trial.report(hparams.x + len(hparams.text) / 1000 + 1 / (step + 1), step=step)
        if hparams.x == 2 and hparams.text == "-2":
            raise ValueError("<b>no</b>")
    """
    return local_project.run_study(program, {"x": [0, 1, 2], "text": STRINGS_TO_ESCAPE}, nb_workers=2)


def test_read_commands_on_finished_study_print_its_results(local_project, study):
    run_hopt, run_hopt_json = local_project.run_hopt, local_project.run_hopt_json
    output = run_hopt("status", "runs/s", "--check").stdout
    assert max(map(len, output.splitlines())) <= 80 and "\x1b" not in output
    assert "11 completed, 1 failed" in output
    assert "1 x exception: trial 11" in output and "ValueError: <b>no</b>" in output
    assert run_hopt("status", "runs/s", "--watch").stdout == output
    status = run_hopt_json("status", "runs/s")
    assert status["state"] == "done" and len(status["trials"]) == 12
    assert list(status["trials"][0]) == [
        "number",
        "state",
        "params",
        "value",
        "dir",
        "checkpoint",
        "attempts",
        "error",
        "unrestored_variables",
    ]
    assert re.search(r"runs/s/version_0 +done +11 +0.33533", run_hopt("ls").stdout)
    assert [entry["path"] for entry in run_hopt_json("ls", "runs")] == [str(study.path)]
    best_summary = run_hopt_json("best", "runs/s")
    assert (best_summary["number"], best_summary["checkpoint"]) == (3, str(study.best.checkpoint))
    assert best_summary["debug"] in run_hopt("best", "runs/s").stdout
    assert run_hopt("logs", "runs/s", 4).stdout == "==> trial 4, attempt 0 <==\nhello from 4\n"
    log_chunks = run_hopt_json("logs", "runs/s", 4, "--attempt", 0, "--rank", 0)
    assert [chunk["text"] for chunk in log_chunks] == ["hello from 4\n"]
    failed_logs = run_hopt("logs", "runs/s", "--failed").stdout
    assert failed_logs.count("==>") == 1 and "Traceback" in failed_logs
    assert "Trial 11 failed" in run_hopt("logs", "runs/s", "--workers").stdout
    assert "&lt;img" in study._repr_html_() and "<img" not in study._repr_html_()


def test_debug_under_pdb_reruns_trial_without_modifying_study(local_project, study):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in study.path.glob("[et]*/**/*")}

    initial_times = get_modification_times()
    debug_argv = local_project.run_hopt_json("best", "runs/s")["debug"].split()
    output = local_project.run_command(*debug_argv, input="p hparams.text\nc\n").stdout
    assert "(Pdb) '-2'" in output and f"result [{study.best.value}]" in output
    assert get_modification_times() == initial_times


def test_export_in_each_format_contains_the_trials(local_project, study):
    rows = list(csv.DictReader(io.StringIO(local_project.run_hopt("export", "runs/s").stdout)))
    assert [row["text"] for row in rows[:4]] == ["'=1+1", *STRINGS_TO_ESCAPE[1:3], "'-2"]
    assert float(rows[3]["value"]) == study.best.value
    local_project.run_hopt("export", "runs/s", "-o", "trials.json")
    exported_trials = json.loads((local_project.path / "trials.json").read_text())["trials"]
    assert exported_trials[1]["params"]["text"] == STRINGS_TO_ESCAPE[1]
    for _ in range(2):
        local_project.run_hopt("export", "runs/s", "-o", "journal.log")
    storage = optuna.storages.JournalStorage(
        optuna.storages.journal.JournalFileBackend(str(local_project.path / "journal.log"))
    )
    for optuna_study in (optuna.load_study(study_name="s", storage=storage), study.to_optuna()):
        assert (len(optuna_study.trials), optuna_study.best_params) == (12, study.best.params)
        assert len(optuna_study.best_trial.intermediate_values) == 3
    assert study.to_dataframe().sort_values("value").number.iloc[0] == 3


def test_clean_with_keep_deletes_only_hopt_checkpoints_of_other_trials(local_project, study):
    assert "--yes" in local_project.run_hopt("clean", "runs/s", expected_status=2).stderr
    assert "checkpoints of 9 of the trials" in local_project.run_hopt("clean", "runs/s", "--keep", 2, "--yes").stdout
    assert [trial.number for trial in study.trials if trial.checkpoint] == [0, 3]
    assert all((trial.dir / "checkpoint.pt").exists() for trial in study.trials)
    assert "no checkpoint" in local_project.run_hopt("clean", "runs/s", "--keep", 2).stdout


def test_dashboard_on_loopback_serves_the_study(local_project, study):
    def fetch_studies():
        with suppress(OSError):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{port}/api/studies").read()

    server = subprocess.Popen(["hopt", "dashboard", "runs/s", "--port", str(port := find_free_port())])
    try:
        assert b'"study_name": "s"' in wait_until(fetch_studies)
    finally:
        server.kill()
        server.wait()


def test_report_without_network_renders_plots_and_logs_no_error(local_project, study, require_dependency, tmp_path):
    require_dependency(shutil.which("chromium") and os.geteuid() == 0, "Chromium, and root for a network namespace")
    local_project.run_hopt("report", "runs/s", "-o", "report.html")
    page_path = local_project.path / "report.html"
    sort_descending_script = (
        "<script>document.querySelectorAll('th')[0].click(); document.querySelectorAll('th')[0].click()</script></body>"
    )
    page_path.write_text(sort_descending_script.join(page_path.read_text().rsplit("</body>", 1)))
    chromium_options = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--enable-logging=stderr",
        f"--user-data-dir={tmp_path}/chromium",
        "--virtual-time-budget=5000",
    ]
    result = local_project.run_command("unshare", "-n", "chromium", *chromium_options, "--dump-dom", page_path.as_uri())
    assert not [line for line in result.stderr.splitlines() if "CONSOLE" in line and "source: chrome" not in line]
    sections = result.stdout[result.stdout.index("<main>") : result.stdout.index("</main>")].split("<section")[1:]
    assert [bool(re.search(r'class="(js-line|point)"', section)) for section in sections] == [True] * 5 + [False]
    assert re.findall(r'<tr><td title="(\d+)"', sections[-1]) == list(map(str, range(11, -1, -1)))
    assert "&lt;img src=x" in sections[-1]


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["status", "nonexistent"], "hopt ls"),
        (["logs", "runs/s", 99], "trials so far are 0 to 0"),
        (["logs", "runs/s", 0, "--rank", 4], "no log of rank 4"),
        (["export", "runs/s", "-o", "trials.xlsx"], "no export format"),
        (["extend", "runs/s", "--trials", 5], "only 1 points"),
        (["run", "nonexistent.yaml"], "No such file"),
        (["report", "runs/s"], "pip install '.[report]'"),
    ],
)
def test_subcommand_with_invalid_input_prints_one_line_with_hint(local_project, argv, expected_message):
    local_project.run_study("def train(hparams): return 1")
    local_project.write_file("stubs/plotly.py", "raise ModuleNotFoundError(name='plotly')")
    result = local_project.run_command("env", "PYTHONPATH=stubs", "hopt", *argv, expected_status=2)
    (error_line,) = result.stderr.splitlines()
    assert expected_message in error_line


def test_every_subcommand_has_help_examples_and_shell_completion(project):
    commands_help_text = project.run_hopt("--help").stdout.partition("Commands:")[2]
    subcommands = re.findall(r"^  (\w+)  ", commands_help_text, re.MULTILINE)
    assert len(subcommands) == 16
    for subcommand in subcommands:
        assert f"  hopt {subcommand}" in project.run_hopt(subcommand, "--help").stdout.partition("Examples:")[2]
    result = project.run_command("env", "_HOPT_COMPLETE=complete_bash", "COMP_WORDS=hopt re", "COMP_CWORD=1", "hopt")
    assert sorted(result.stdout.split()) == ["report", "resume", "retry"]
