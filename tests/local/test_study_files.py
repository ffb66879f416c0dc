"""Study files, commands as trials, and the examples in configs/ that need no cluster."""

import json

import pytest
from project import read_markers

from hopt import HoptError, config
from hopt.backends.interpreter import build_runner_argv
from hopt.store.settings import RuntimeSettings, ScriptProgram, StudySettings

STUDY_YAML = """\
name: s
log_path: runs
command: echo loss={lr} {word}
metric: {name: loss}
space:
  lr: [1e-3, .5e1]
  word: [no, on, 010, 12:30]
cluster:
  job_time: 48:00:00
  setup: ["echo ${SLURM_JOB_ID} ${X:-1} ${name}"]
"""
# Each key refers nine times to the previous key, so the document expands to 9**13 items.
EXPONENTIAL_ALIASES = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{chr(98 + index)}: &{chr(98 + index)} [{f'*{chr(97 + index)}, ' * 9}]\n" for index in range(12)
)


@pytest.fixture
def run_dry_run(project, capsys):
    """A function that returns the output lines of a dry run of a study file, without querying Slurm."""

    def run_study_file(yaml_text, *overrides, encoding="utf-8"):
        (project.path / "s.yaml").write_bytes(yaml_text.encode(encoding))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("hopt.launch.launcher.validate_partition_limits", lambda resources: None)
            config.run("s.yaml", ["search.seed=0", *overrides], dry_run=True)
        return [line for line in capsys.readouterr().out.splitlines() if not line.startswith("exec")]

    return run_study_file


def test_study_file_with_ambiguous_yaml_scalars_keeps_literal_values(run_dry_run):
    lines = run_dry_run(STUDY_YAML)
    assert {
        "#SBATCH --time=48:00:00",
        "echo ${SLURM_JOB_ID} ${X:-1} ${name}",
        "  lr: 0.001, 5",
        "  word: 'no', 'on', '010', '12:30'",
    } <= set(lines)
    assert run_dry_run(STUDY_YAML.replace("\n", "\r\n"), encoding="utf-8-sig") == lines
    assert run_dry_run(STUDY_YAML, encoding="utf-16") == lines
    overrides = ["cluster.job_time=12:00", "space.lr={low: 1, high: 3}", "cluster.account=${name}"]
    assert {"#SBATCH --time=12:00", "#SBATCH --account=s", "  lr: 1, 2, 3"} <= set(run_dry_run(STUDY_YAML, *overrides))


@pytest.mark.parametrize(
    ("original_text", "replacement", "expected_message"),
    [
        ("metric:", "metirc:", "no key 'metirc'. Did you mean 'metric'"),
        ("job_time", "jobtime", "Did you mean 'job_time'"),
        ("{word}", "{wrod}", "no placeholder {wrod}. Did you mean 'word'"),
        ("  word:", "  lr:", "line 7: the key 'lr' is repeated"),
        ("  word:", "\tword:", "line 7"),
        ("[1e-3, .5e1]", "{low: 0, high: 1}", "type: float"),
        ("[1e-3, .5e1]", "{min: 0, max: 1}", "no key 'min'"),
        ("[1e-3, .5e1]", "0.1, 0.2", "Put a list in brackets"),
        ("[1e-3, .5e1]", "[" * 500 + "]" * 500, "nesting exceeds 20 levels"),
        ("name: s", "#" * 300_000, "larger than 256 KB"),
        ("name: s", EXPONENTIAL_ALIASES, "aliases"),
        ("{word}", "{lr:.3f}", "Write {lr}"),
        ("{word}", "${lr}", "Write {lr}"),
        ("{word}", "&& rm x", "no shell runs it"),
    ],
    ids=lambda value: value[:20],
)
def test_study_file_when_invalid_raises_specific_error(run_dry_run, original_text, replacement, expected_message):
    with pytest.raises(HoptError, match=expected_message.replace("{", r"\{")):
        run_dry_run(STUDY_YAML.replace(original_text, replacement))


def test_placeholder_in_shell_code_with_metacharacters_is_rejected(run_dry_run):
    with pytest.raises(HoptError, match="would become shell code"):
        run_dry_run(STUDY_YAML, "command=bash -c 'echo {word}'", "space.word=['a; b']")


def test_override_with_typo_is_rejected(run_dry_run):
    for override, expected_message in (
        ("space.lrr=5", "Did you mean 'lr'"),
        ("space.lr=1,2", "brackets"),
        ("space.lr=", "no value"),
    ):
        with pytest.raises(HoptError, match=expected_message):
            run_dry_run(STUDY_YAML, override)


def test_placeholder_with_any_value_expands_to_one_argument(local_project):
    values = ["a b", "$(touch injected); `x`", "{dir} ${_HOME}", "-x", ""]
    local_project.write_file(
        "record_argv.py",
        "import os, sys; print(sys.argv[1:], os.environ['EXTRA'], file=open(os.environ['HOPT_TRIAL_DIR'] + '/markers', 'w'))",
    )
    study_config = {
        "command": "python record_argv.py {word} {{word}} $HOPT_TRIAL_NUMBER {params}",
        "env": {"EXTRA": "<{word}>"},
        "log_path": "runs",
        "space": {"word": values, "nested": {"n": 3}},
    }
    local_project.write_file("s.yaml", json.dumps(study_config))
    local_project.run_hopt("run", "s.yaml")
    for trial_number, value in enumerate(values):
        flags = ["--nested.n", "3", *(["--word=-x"] if value == "-x" else ["--word", value])]
        expected_argv = [value, "{word}", str(trial_number), *flags]
        assert read_markers(local_project.open_study(), trial_number) == [f"{expected_argv} <{value}>"]


def test_command_without_metric_fails_with_output_tail(local_project):
    local_project.write_file(
        "s.yaml",
        "command: sh -c 'echo one; echo two; exit {status}'\nmetric: loss\nspace: {status: [0, 3]}\nlog_path: runs",
    )
    local_project.run_hopt("run", "s.yaml", expected_status=1)
    missing_metric_error, exit_status_error = (trial.error for trial in local_project.open_study().trials)
    assert "without printing loss=<number>" in missing_metric_error and "one\ntwo" in missing_metric_error
    assert "status 3" in exit_status_error


def test_function_example_receives_nested_parameters(project):
    project.copy_example_configs()
    project.run_hopt("run", "configs/function.yaml", "--local")
    best_trial = project.open_study("function").best
    assert best_trial.value == pytest.approx((1 - 2 * best_trial.params["optimizer.lr"]) ** 40)
    result = project.run_hopt(
        "run", "configs/function.yaml", "function=configs.programs.quadratic:trian", expected_status=2
    )
    assert "defines no 'trian'" in result.stderr


@pytest.mark.parametrize(
    ("image", "expected_prefixes"),
    [("image.sif", ["exec", "--nv", "--bind"]), ("image.sqsh", ["--container-image="])],
)
def test_runner_command_with_container_has_runtime_options_and_mounts(project, image, expected_prefixes):
    settings = StudySettings(program=ScriptProgram(), runtime=RuntimeSettings(container=image), gpus_per_worker=1)
    argv = build_runner_argv(project.path, settings)
    assert all(any(argument.startswith(prefix) for argument in argv) for prefix in expected_prefixes)
    assert any(f"{project.path}:{project.path}" in argument for argument in argv)
    assert argv[-2:] == ["runner", str(project.path)]
