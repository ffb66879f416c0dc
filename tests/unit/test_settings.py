"""Rendering settings as sbatch directives, parsing Slurm's output, and creating code snapshots."""

import math
from pathlib import Path

import pytest

from hopt import HoptError, HyperOptArgumentParser, SlurmCluster
from hopt.backends.slurm import output_parser
from hopt.backends.slurm.backend import SlurmBackend
from hopt.store import code_snapshot
from hopt.store.resources import parse_time_limit_s


@pytest.fixture
def render_directives(project, capsys, monkeypatch):
    """A function that returns the sbatch directives of a dry run, with the Slurm commands hidden."""
    monkeypatch.setenv("PATH", "/nonexistent")

    def run_dry_run(sbatch_options=(), search_options=None, **settings):
        cluster = SlurmCluster(HyperOptArgumentParser().parse_args([]), "runs")
        for name, value in settings.items():
            setattr(cluster, name, value)
        for option in sbatch_options:
            cluster.add_slurm_cmd(*option)
        assert cluster.optimize_parallel_cluster_gpu(len, dry_run=True, **search_options or {}) is None
        assert not list(project.path.glob("runs"))
        return [
            line.removeprefix("#SBATCH --")
            for line in capsys.readouterr().out.splitlines()
            if line.startswith("#SBATCH")
        ]

    return run_dry_run


@pytest.mark.parametrize(
    ("job_time", "expected_minutes"),
    [
        (90, 90),
        ("15:00", 15),
        ("2-3", 51 * 60),
        ("1:90:00", 150),
        ("0:01", 1),
        ("00-48:00:00", 2880),
        ("1-0:30", 1470),
        ("0", math.inf),
        ("UNLIMITED", math.inf),
    ],
)
def test_parse_time_limit_in_each_format_matches_slurm(job_time, expected_minutes):
    assert parse_time_limit_s(job_time) == expected_minutes * 60


@pytest.mark.parametrize(
    ("sbatch_options", "settings", "expected_directive", "absent_prefix"),
    [
        ([("mem-per-cpu", 100, "")], {}, "mem-per-cpu=100", "mem="),
        ([("gpus-per-node", 4, "")], {}, "gpus-per-node=4", "gres"),
        ([("tasks-per-node", 2, "")], {}, "ntasks-per-node=2", "ntasks-per-node=1"),
        ([("ntasks", 4, "")], {}, "ntasks=4", "ntasks-per-node"),
        ([("p", "gpu", ""), ("part", "cpu", "")], {"partition": "old"}, "partition=cpu", "partition=old"),
        ([("time ", "1:00:00", "")], {}, "time=1:00:00", "time=15"),
        ([("exclusive",), ("no-requeue", "", "")], {}, "exclusive", "requeue"),
        ([("constraint", '"a|b"', "")], {}, 'constraint="a|b"', "qos"),
        ([("signal", None)], {"memory_mb_per_node": 0}, "mem=0", "signal"),
        ([], {"memory_mb_per_node": "24g", "per_experiment_nb_cpus": 0}, "mem=24G", "cpus-per-task"),
        ([], {"memory_mb_per_node": None, "per_experiment_nb_gpus": "2"}, "gres=gpu:2", "mem"),
        ([], {"per_experiment_nb_gpus": 0}, "nodes=1", "gres"),
    ],
)
def test_sbatch_options_when_added_override_default_directives(
    render_directives, sbatch_options, settings, expected_directive, absent_prefix
):
    directives = render_directives(sbatch_options, **settings)
    assert expected_directive in directives
    assert not [directive for directive in directives if directive.startswith(absent_prefix)]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"per_experiment_nb_gpu": 1}, "Did you mean 'per_experiment_nb_gpus'"),
        ({"search_options": {"nb_worker": 1}}, "Did you mean 'nb_workers'"),
        ({"search_options": {"direction": "min"}}, "no direction 'min'"),
        ({"search_options": {"nb_trials": -1}}, "nb_trials must be"),
        ({"search_options": {"job_name": "../up"}}, "cannot name a directory"),
        ({"sbatch_options": [("array", "0-4", "")]}, "make the repeat a parameter"),
        ({"sbatch_options": [("signal", "USR1@90", "")]}, "minutes_to_checkpoint_before_walltime"),
        ({"partition": "a\n#SBATCH --uid=0"}, "line break"),
        ({"email": "me@example.org\nBcc: x"}, "line break"),
        ({"memory_mb_per_node": "lots"}, "not an amount of memory"),
        ({"job_time": 1.5}, "cannot parse"),
        ({"backend": "lcoal"}, "Did you mean 'local'"),
        ({"sbatch_options": [("output", "missing/%j.out", "")]}, "missing, which does not exist"),
        ({"stage": "missing.tar"}, "does not exist"),
    ],
)
def test_setting_when_invalid_raises_specific_error(render_directives, options, expected_message):
    with pytest.raises(HoptError, match=expected_message):
        render_directives(**options)


def test_site_profile_provides_defaults_and_omits_options(render_directives, project, monkeypatch):
    project.write_file(
        "../../config/hopt/site.yaml",
        "partition: gpu\naccount: lab\njob_time: 12:00\nomit: [mem, gres]\noptions: {qos: low}",
    )
    project.write_file("../../config/hopt/other.yaml", "account: other")
    directives = render_directives(partition="debug", qos="high", memory_mb_per_node=10)
    assert {"partition=debug", "account=lab", "time=12:00", "qos=high"} <= set(directives)
    assert not [directive for directive in directives if directive.startswith(("mem", "gres"))]
    monkeypatch.setenv("HOPT_SITE", "other")
    assert "account=other" in render_directives()


@pytest.mark.parametrize(
    ("row", "expected_phase", "expected_exit_reason"),
    [
        ("RUNNING|None|0|N/A|2030-01-01T00:10:00", "running", None),
        ("RUNNING|None|0|2030-01-01T00:00:00|2030-01-01T00:00:10", "running", "preemption"),
        ("COMPLETING|TimeLimit|0|N/A|2030-01-01T00:00:00", "terminating", "walltime"),
        ("COMPLETING|None|0|2030-01-01T00:00:00|2030-01-01T00:00:00", "terminating", "preemption"),
        ("COMPLETING|None|0|2030-01-01T00:00:00|2030-01-01T00:00:04", "terminating", "cancel"),
        ("COMPLETING|None|0|N/A|2030-01-01T00:00:00", "terminating", "cancel"),
        ("SUSPENDED|None|0|N/A|NONE", "running", None),
        ("OUT_OF_MEMORY|OutOfMemory|0|N/A|2030-01-01T00:00:00", "ended", "host_memory"),
    ],
)
def test_parse_squeue_for_each_job_state_returns_phase_and_exit_reason(row, expected_phase, expected_exit_reason):
    ((working_directory, status),) = output_parser.parse_squeue(f"7_1|{row}|1:05|1-00:00:00|/a|b\n").values()
    assert (working_directory, status.phase, status.exit_reason) == ("/a|b", expected_phase, expected_exit_reason)
    assert (status.remaining_s, status.time_limit_s) == (65, 86_400)


def test_host_list_with_ranges_expands_to_host_names(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "a[08-10,2],b r[1-2]n[1-2]")
    expected = ["a08", "a09", "a10", "a2", "b", "r1n1", "r1n2", "r2n1", "r2n2"]
    assert SlurmBackend(store=None).get_allocation().nodes == expected


def test_code_snapshot_copies_code_links_other_files_and_preserves_permissions(project, tmp_path):
    for relative_path in (
        "a.py",
        "pkg/deep/b.py",
        "configs/model/c.yaml",
        "data/d.json",
        "logs/hparams.yaml",
        "env/pyvenv.cfg",
        "env/e.py",
        ".env",
    ):
        project.write_file(relative_path, "x")
    project.path.chmod(0o700)
    code_snapshot.create_snapshot([str(project.path)], tmp_path / "code/0")
    snapshot = code_snapshot.CodeSnapshot(tmp_path / "code/0")
    snapshot_path = Path(snapshot.map_path(str(project.path)))
    assert sorted(path.name for path in snapshot_path.iterdir() if path.is_symlink()) == [".env", "data", "env", "logs"]
    copied_flags = [
        snapshot.map_path(relative_path) != relative_path
        for relative_path in ("pkg/deep/b.py", "configs/model/c.yaml", "data/d.json")
    ]
    assert copied_flags == [True, True, False]
    assert snapshot_path.stat().st_mode & 0o077 == 0


def test_code_snapshot_over_size_limit_fails_before_copying(project, tmp_path, monkeypatch):
    monkeypatch.setattr(code_snapshot, "MAX_ENTRIES", 3)
    for index in range(5):
        project.write_file(f"m{index}.py", "")
    with pytest.raises(HoptError, match="freeze_code"):
        code_snapshot.create_snapshot([str(project.path)], tmp_path / "code")
    assert not (tmp_path / "code").exists()
