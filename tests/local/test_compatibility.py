"""Scripts, local pools and ``Experiment`` in the style of existing test-tube code."""

import csv
import json
import pickle
from concurrent.futures import ProcessPoolExecutor
from textwrap import dedent

import numpy
import pytest
from project import TEST_TUBE_HEADER, read_values, wait_for_completion

from hopt import Experiment, HyperOptArgumentParser, SlurmCluster


def test_checkpoint_callbacks_on_script_cluster_without_optimizer_restore_state(local_project):
    local_project.run_test_tube_script("""
        state = {"step": 0}
        def main(hparams):
            record_values(state["step"], Experiment("logs").version)
            if not state["step"]:
                state["step"] = 7
                os.kill(os.getpid(), 15)
                time.sleep(600)
        cluster = SlurmCluster(parser.parse_args(), "runs")
        path = pathlib.Path(f"state {cluster.hpc_exp_number}")
        cluster.set_checkpoint_save_function(lambda: path.write_text(json.dumps(state)), {})
        cluster.set_checkpoint_load_function(lambda: state.update(json.loads(path.read_text())), {})
        cluster.optimize_parallel_cluster_cpu(main)
        """)  # fmt: skip
    study = wait_for_completion(local_project.open_study())
    assert sorted(read_values(study)) == [[(0, version), (7, version)] for version in (0, 1)]


def test_hparams_in_trial_keep_their_types(local_project):
    local_project.run_test_tube_script("""
        import numpy
        class Mode(enum.Enum):
            FAST = 1
        def main(hparams, trial):
            record_values(repr(hparams.value) if not callable(hparams.value) else hparams.value(), hparams.timestamp, hparams.text, hparams.flag)
        OPTIONS = [False, None, [1, (2,)], {"a": {1}}, pathlib.Path("a b"), numpy.float32(0.1), numpy.int64(3), "'$(touch injected)'", "", Mode.FAST]
        parser.opt_list("--value", default=True, options=[*OPTIONS, lambda: "called"], tunable=True)
        parser.add_argument("--timestamp", default=time.time())
        parser.add_argument("--text")
        parser.add_argument("--flag", action="store_true")
        hparams = parser.parse_args()
        pathlib.Path("expected").exists() or pathlib.Path("expected").write_text(json.dumps([hparams.timestamp, *map(repr, OPTIONS), "called"]))
        SlurmCluster(hparams, "runs").optimize_parallel_cluster_cpu(main)
        """, "--depth", "1", "--text", '"a" `b` $c', "--flag")  # fmt: skip
    timestamp, *expected_values = json.loads((local_project.path / "expected").read_text())
    study = wait_for_completion(local_project.open_study())
    assert read_values(study) == [[(value, timestamp, '"a" `b` $c', True)] for value in expected_values]


def test_optimize_calls_in_loop_accept_every_function_signature(local_project):
    local_project.run_test_tube_script("""
        class Model:
            def fit(self, hparams):
                record_values("method", hparams.depth, hparams.call_index)
        def train_with_three_arguments(hparams, cluster, results):
            record_values("three", hparams.depth, hparams.call_index)
        def train_with_tag(hparams, tag):
            record_values(tag, hparams.depth, hparams.call_index)
        hparams, previous_names = parser.parse_args(), []
        cluster = SlurmCluster(hparams, "runs")
        for hparams.call_index, function in enumerate([
            Model().fit,
            train_with_three_arguments,
            functools.partial(train_with_tag, tag="partial"),
            lambda *args: record_values(len(args), *previous_names, args[0].hpc_exp_number),
        ]):
            previous_names = [cluster.optimize_parallel_cluster_cpu(function, 1).path.name]
        """)  # fmt: skip
    studies = [wait_for_completion(local_project.open_study(f"s/version_{version}")) for version in range(4)]
    actual = [read_values(study)[0][0] for study in studies]
    assert actual == [("method", 2, 0), ("three", 2, 1), ("partial", 2, 2), (2, "version_2", 3_000_000)]


def test_script_rerun_with_different_function_fails(local_project):
    local_project.run_test_tube_script("""
        launcher_function, trial_function = (lambda hparams: 1), (functools.partial(print))
        SlurmCluster(parser.parse_args(), "runs").optimize_parallel_cluster_cpu(trial_function if "HOPT_TRIAL_DIR" in os.environ else launcher_function)
        """)  # fmt: skip
    assert "same optimize calls" in wait_for_completion(local_project.open_study(), "failed").trials[0].error


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("cluster.script_name = '-O -m other'", ("other", False, None)),
        ("cluster.script_name = 'other.py'", ("other", True, None)),
        ("cluster.python_cmd = 'python -u -O'", ("s", False, None)),
        ("cluster.python_cmd = 'nice env MARKER=$HOME python'", ("s", True, "home")),
    ],
)
def test_script_name_and_python_cmd_when_set_determine_trial_command(local_project, assignment, expected, monkeypatch):
    monkeypatch.setenv("HOME", "home")
    template = """
        NAME = {name!r}
        cluster = SlurmCluster(argparse.Namespace(name=NAME), "runs", enable_log_out=False)
        {assignment}
        def main(hparams):
            print("out"), print("err", file=sys.stderr)
            record_values(NAME, __debug__, os.environ.get("MARKER"))
        cluster.optimize_parallel_cluster_cpu(main, job_name="s")
        """
    local_project.write_file("other.py", TEST_TUBE_HEADER + dedent(template.format(name="other", assignment="")))
    local_project.run_test_tube_script(template.format(name="s", assignment=assignment))
    study = wait_for_completion(local_project.open_study())
    assert read_values(study) == [[expected]] and study.trials[0].log().read_text() == "err\n"


def test_function_without_script_is_pickled(local_project):
    parser, offset = HyperOptArgumentParser(), 10
    parser.opt_list("--function", options=[lambda x: x + 1, lambda x: -x], tunable=True)
    cluster = SlurmCluster(parser.parse_args([]), "runs")
    study = cluster.optimize_parallel_cluster_cpu(
        lambda hparams, trial: hparams.function(offset) * trial.per_experiment_nb_cpus
    )
    assert [trial.value for trial in study.trials] == [11, -10]


def test_optimize_parallel_methods_return_same_results_as_test_tube(project):
    output = project.run_test_tube_script("""
        def train_on_gpu(hparams, gpu_ids):
            return 1 / (hparams.depth - 2), gpu_ids == os.environ["CUDA_VISIBLE_DEVICES"] == "3,4"
        if __name__ == "__main__":
            hparams = parser.parse_args()
            result_lists = [
                hparams.optimize_parallel_cpu(lambda hparams: {"doubled": 2 * hparams.depth}, nb_trials=9, nb_workers=2),
                hparams.optimize_parallel_gpu(train_on_gpu, ["3,4"]),
                hparams.optimize_trials_parallel_gpu(train_on_gpu, 1, hparams.generate_trials(2)[::-1], ["3,4"]),
            ]
            return_value = hparams.optimize_parallel(lambda hparams, worker_index: open(f"ran {hparams.depth} {worker_index}", "w").close(), 2, 1)
            print([[(trial.depth, result) for trial, result in results] for results in result_lists], return_value)
        """).stdout  # fmt: skip
    assert (
        output.splitlines()[-1]
        == "[[(2, {'doubled': 4}), (4, {'doubled': 8})], [(2, None), (4, (0.5, True))], [(4, (0.5, True)), (2, None)]] None"
    )
    assert sorted(path.name for path in project.path.glob("ran *")) == ["ran 2 0", "ran 4 0"]


def read_csv_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_experiment_after_logging_has_test_tube_files(tmp_path):
    from PIL import Image
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    experiment = Experiment(save_dir=tmp_path, name="a", description="first")
    experiment.tag({"model": 'a, "b"'})
    experiment.argparse(type("Namespace", (), {"__init__": lambda self: vars(self).update(lr=0.1, call=print)})())
    experiment.log({"loss": numpy.float32(0.5)})
    directory = tmp_path / "a/version_0"
    inode = (directory / "metrics.csv").stat().st_ino
    experiment.log({"loss": 0.25}, global_step=7)
    assert (directory / "metrics.csv").stat().st_ino == inode
    experiment.log({"val": {"top1": 1}, "png_digit": numpy.eye(3)})
    experiment.add_histogram("weights", numpy.arange(9), 0)
    experiment.close()
    metric_rows = read_csv_rows(directory / "metrics.csv")
    assert [(row["loss"], row["top1"]) for row in metric_rows] == [("0.5", ""), ("0.25", ""), ("", "1")]
    tag_rows = read_csv_rows(directory / "meta_tags.csv")
    assert tag_rows == [{"key": "model", "value": 'a, "b"'}, {"key": "lr", "value": "0.1"}]
    assert Image.open(f"{experiment.get_media_path('a', 0)}/digit_2.png").getpixel((1, 1)) == 255
    events = EventAccumulator(str(directory / "tf")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("loss")] == [(0, 0.5), (7, 0.25)]
    assert events.Tags()["histograms"] == ["weights"]
    unpickled_experiment = pickle.loads(pickle.dumps(Experiment(tmp_path, "a", version=0)))
    assert (
        unpickled_experiment.tags["lr"],
        unpickled_experiment.metrics[1]["loss"],
        unpickled_experiment.description,
    ) == (0.1, 0.25, "first")
    Experiment(tmp_path, "b", debug=True).log({"loss": 1})
    assert not (tmp_path / "b").exists()


def create_experiment_version(directory):
    return Experiment(directory).version


def test_experiments_created_concurrently_get_distinct_versions(tmp_path):
    with ProcessPoolExecutor(16) as pool:
        assert sorted(pool.map(create_experiment_version, [tmp_path] * 16)) == list(range(16))
