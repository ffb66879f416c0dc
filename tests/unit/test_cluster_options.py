"""A cluster option is declared once, and has the same effect in Python, a study file and a site profile."""

import os
import shutil

import pytest
import yaml
from project import REPOSITORY_ROOT

from hopt import HoptError, SlurmCluster
from hopt.launch.study_file import load_cluster_settings
from hopt.options.cluster_options import OPTION_DEFINITIONS

NON_DEFAULT_VALUES = {
    "partition": "gpu",
    "account": "lab",
    "qos": "low",
    "constraint": "a|b",
    "job_time": "48:00:00",
    "nodes": 2,
    "tasks_per_node": 3,
    "cpus": 4,
    "memory": "24G",
    "gpus": 2,
    "gpu_type": "a100",
    "options": {"exclusive": True},
    "omit": ["mem"],
    "srun_options": ["--mpi=none"],
    "modules": ["cuda"],
    "setup": ["echo ${#HOME} ${NAME:-x} \\${literal} ${cluster.gpus}"],
    "python_cmd": "python -u",
    "container": "docker://image",
    "stage": [__file__],
    "backend": "local",
    "trials_per_job": 2,
    "enable_log_out": False,
    "enable_log_err": False,
    "minutes_to_checkpoint_before_walltime": 1,
    "checkpoint_every_minutes": None,
    "max_allocations": 3,
    "email": "other@example.org",
    "on_done": False,
    "on_fail": False,
    "smtp_server": "localhost:25",
    "smtp_user": "me",
}
BASE_VALUES = {"gpus": 1, "email": "me@example.org", "on_done": True, "on_fail": True}


@pytest.fixture
def site_profile_path(project, monkeypatch):
    path = project.write_file("site.yaml", "")
    monkeypatch.setenv("HOPT_SITE", str(path))
    return path


def describe_cluster(**values):
    cluster = SlurmCluster()
    cluster.job_name, cluster.on_gpu = "doctor", True
    for name, value in values.items():
        setattr(cluster, name, value)
    return cluster.describe()


def test_option_table_covers_every_stored_option():
    assert OPTION_DEFINITIONS.keys() - NON_DEFAULT_VALUES.keys() == {"freeze_code"}  # freeze_code is a program setting.


@pytest.mark.parametrize("name", NON_DEFAULT_VALUES)
def test_option_in_any_source_under_either_name_gives_same_settings(project, site_profile_path, name):
    base_values = {key: value for key, value in BASE_VALUES.items() if key != name}
    expected = describe_cluster(**base_values, **{name: NON_DEFAULT_VALUES[name]})
    assert expected != describe_cluster(**BASE_VALUES)
    for key in filter(None, [name, OPTION_DEFINITIONS[name].test_tube_alias]):
        values = {**base_values, key: NON_DEFAULT_VALUES[name]}
        assert describe_cluster(**values) == expected
        study_file_path = project.write_file("study.yaml", yaml.safe_dump({"cluster": values}))
        assert load_cluster_settings(study_file_path, [])[0] == expected
        site_profile_path.write_text(yaml.safe_dump(values))
        assert describe_cluster() == load_cluster_settings(None, [])[0] == expected
        site_profile_path.write_text("")


def test_newly_declared_option_is_rendered_from_python_study_file_and_site_profile(project, tmp_path):
    package_directory = shutil.copytree(REPOSITORY_ROOT / "hopt", tmp_path / "patched" / "hopt")
    declarations_path = package_directory / "options/cluster_options.py"
    declaration = '    licenses: str | None = define_option(None, sbatch="licenses")\n'
    declarations_path.write_text(
        declarations_path.read_text().replace("    gpu_type: str", declaration + "    gpu_type: str")
    )
    env = os.environ | {"PYTHONPATH": str(package_directory.parent)}
    script_source = """
        from hopt import SlurmCluster
        cluster = SlurmCluster()
        cluster.licenses = "python:1"
        cluster.optimize_parallel_cluster_cpu(len, dry_run=True)
        """
    assert (
        "#SBATCH --licenses=python:1" in project.run_python(project.write_file("s.py", script_source), env=env).stdout
    )
    argv = ("-m", "hopt", "run", project.write_file("study.yaml", "command: echo"), "--dry-run")
    assert "#SBATCH --licenses=file:1" in project.run_python(*argv, "cluster.licenses=file:1", env=env).stdout
    env["HOPT_SITE"] = str(project.write_file("site.yaml", "licenses: site:1"))
    assert "#SBATCH --licenses=site:1" in project.run_python(*argv, env=env).stdout


def test_site_profile_email_enables_both_mails(site_profile_path):
    site_profile_path.write_text("email: me@example.org")
    mail = describe_cluster().mail
    assert (mail.address, mail.on_done, mail.on_fail) == ("me@example.org", True, True)


def test_script_extends_site_setup_and_replaces_conflicting_site_options(site_profile_path):
    site_profile_path.write_text(
        "modules: [gcc]\nsetup: a\nsrun_options: [-v]\noptions: {mem-per-cpu: 1G, gres: gpu:4}"
    )
    cluster = SlurmCluster()
    cluster.load_modules("cuda")
    cluster.add_command("b")
    cluster.srun_options.append("-l")
    cluster.memory = 2000  # The assignment is explicit, although 2000 is the default.
    cluster.add_slurm_cmd("gpus-per-node", 2)
    resources = cluster.describe().resources
    assert (resources.modules, resources.setup_commands) == (["gcc", "cuda"], ["a", "b"])
    assert resources.srun_options == ["-v", "-l"]
    memory_and_gpu_options = {name: value for name, value in resources.options.items() if name.startswith(("mem", "g"))}
    assert memory_and_gpu_options == {"mem": "2000", "gpus-per-node": "2"}


@pytest.mark.parametrize(
    ("profile_yaml", "expected_message"),
    [
        ("account: ???", "account in .*site.yaml is [?]{3}"),
        ("modules: ['???']", "modules in .*site.yaml is [?]{3}"),
        ("partition: [a, b]", "partition in .*site.yaml takes one value"),
        ("gpus: many", r"gpus \(per_experiment_nb_gpus\) must be a number"),
    ],
)
def test_invalid_site_option_error_names_option(site_profile_path, profile_yaml, expected_message):
    site_profile_path.write_text(profile_yaml)
    with pytest.raises(HoptError, match=expected_message):
        load_cluster_settings(None, [])


def test_option_that_site_omits_does_not_replace_its_alternative(site_profile_path):
    site_profile_path.write_text("omit: [gres, mem]\noptions: {gpus-per-node: 1, mem-per-cpu: 1G}")
    options = describe_cluster(gpus=2, memory="4G").resources.options
    assert {name: value for name, value in options.items() if name.startswith(("mem", "g"))} == {
        "gpus-per-node": "1",
        "mem-per-cpu": "1G",
    }


def test_empty_list_and_false_disable_option():
    settings = describe_cluster(constraint=[], email=[], minutes_to_checkpoint_before_walltime=False)
    assert ("constraint" in settings.resources.options, settings.mail.address, settings.margin_s) == (False, None, 0)


def test_subclass_method_named_like_option_is_not_its_value():
    class CustomCluster(SlurmCluster):
        def setup(self):
            self.add_command("echo ready")

    cluster = CustomCluster()
    cluster.setup()
    assert cluster.describe().resources.setup_commands == ["echo ready"]
