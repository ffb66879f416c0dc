"""What a checkpoint leaves out, what hopt does about state that it cannot restore, and how users can check both."""

import subprocess
import sys

import pytest
from project import get_causes, get_warnings, read_markers, wait_for_completion

SIMULATOR = """
import ctypes
class Simulator:
    def __init__(self):
        self.pointer = ctypes.pointer(ctypes.c_int())
    def advance_time(self):
        self.pointer[0] += 1
        return self.pointer[0]
def request_pause(trial, is_due):
    if is_due and not trial.resumed:
        os.kill(os.getpid(), signal.SIGUSR1)
"""


def run_program(project, body, space=None, **options):
    return project.run_study(SIMULATOR + body.replace("\n    ", "\n"), space, **options)


def test_pause_with_live_simulator_waits_for_outer_safe_point(local_project):
    body = """
    def train(hparams, trial):
        total = 0
        for episode in trial.resumable(range(3)):
            simulator = Simulator()
            for step in trial.resumable(range(4)):
                total += simulator.advance_time()
                request_pause(trial, (episode, step) == (1, 1))
                append_marker(trial, trial.resumed)
        return total
    """
    study = run_program(local_project, body)
    assert (study.best.value, study.best.unrestored_variables) == (30, [])
    assert read_markers(study) == ["False"] * 8 + ["True"] * 4


def test_forced_resume_with_live_simulator_names_it_in_trial_status_and_report(local_project):
    body = """
    def train(hparams, trial):
        simulator, total = Simulator(), 0
        for step in trial.resumable(range(4)):
            total += simulator.advance_time()
            request_pause(trial, step == 1)
        return total
    """
    study = run_program(local_project, body)
    assert (study.best.value, study.best.unrestored_variables) == (6, ["simulator"])
    assert "1 trial (0) had to resume without restoring simulator" in get_warnings(study)
    local_project.run_hopt("report", study.path, "-o", "report.html")
    assert "without restoring simulator" in (local_project.path / "report.html").read_text()


@pytest.mark.parametrize("rank_count", [1, 2])
def test_search_with_live_simulator_stops_trials_but_never_pauses_them(local_project, rank_count):
    body = """
    def train(hparams, trial):
        simulator = Simulator() if trial.rank == trial.world_size - 1 else None
        for step in trial.resumable(range(50)):
            elapsed_time = simulator.advance_time() if simulator else step + 1
            assert elapsed_time == step + 1
            trial.report(hparams.x + 1 / elapsed_time)
    """
    options = {"strategy": "optuna", "nb_trials": 14, "nb_workers": 1, "seed": 0}
    study = run_program(local_project, body, {"x": (0.0, 1.0)}, settings={"tasks_per_node": rank_count}, **options)
    assert {tuple(get_causes(trial)) for trial in study.trials} == {("result",), ("stop",)}
    assert "cannot restore simulator.pointer" in get_warnings(study)


@pytest.mark.parametrize("is_tracked", [False, True])
def test_simulator_with_state_dict_is_restored_through_it(local_project, is_tracked):
    body = f"""
    class SavedSimulator(Simulator):
        def state_dict(self):
            return {{"time": self.pointer[0]}}
        def load_state_dict(self, state):
            self.pointer = ctypes.pointer(ctypes.c_int(state["time"]))
    def train(hparams, trial):
        simulator, total = SavedSimulator(), 0
        if {is_tracked}:
            trial.track(simulator=simulator)
        for step in trial.resumable(range(4)):
            total += simulator.advance_time()
            request_pause(trial, step == 1)
        return total
    """
    trial = run_program(local_project, body).best
    assert (trial.value, len(trial.attempts), trial.unrestored_variables) == (10, 2, [])


def test_short_inner_loops_do_not_use_up_the_snapshot_budget_of_the_outer_loop(local_project):
    body = """
    def train(hparams, trial):
        history = []
        for iteration in trial.resumable(range(3)):
            offset = len(history)
            for episode in trial.resumable(range(500)):
                for _ in trial.resumable(range(1)):
                    history.append(offset)
                request_pause(trial, (iteration, episode) == (2, 100))
        return sum(history)
    """
    trial = run_program(local_project, body).best
    assert (trial.value, len(trial.attempts), trial.unrestored_variables) == (750_000, 2, [])


def test_backward_pass_through_graph_from_before_resume_names_its_tensor(local_project):
    body = """
    import torch, types
    def train(hparams, trial):
        weight, state = torch.ones(2, requires_grad=True), types.SimpleNamespace(loss=0)
        for step in trial.resumable(range(4)):
            state.loss += weight.pow(2).sum()
            request_pause(trial, step == 1)
        state.loss.backward()
        return state.loss
    """
    trial = run_program(local_project, body).best
    assert (trial.value, trial.unrestored_variables) == (8, ["state"])


def test_excluded_and_unchanged_variables_keep_their_new_values(local_project):
    body = """
    import types
    def train(hparams, trial):
        trial.exclude_from_checkpoint("simulator", "attempt_step_count", "state.cache")
        simulator, attempt_step_count, started_at = Simulator(), 0, time.time()
        state = types.SimpleNamespace(cache=[], steps=[], process_id=os.getpid())
        append_marker(trial, started_at)
        for step in trial.resumable(range(5)):
            attempt_step_count += 1
            state.cache.append(simulator.advance_time())
            state.steps.append(step)
            request_pause(trial, step == 1)
        append_marker(trial, started_at)
        append_marker(trial, (attempt_step_count, state.cache, state.steps, state.process_id == os.getpid()))
    """
    study = run_program(local_project, body)
    first_start, second_start, final_start, values = read_markers(study)
    assert first_start != second_start == final_start and values == "(3, [1, 2, 3], [0, 1, 2, 3, 4], True)"
    assert study.trials[0].unrestored_variables == []


def test_checkpoint_omits_unchanged_data_and_detects_any_change(local_project):
    body = """
    import numpy
    def train(hparams, trial):
        unchanged, changed = numpy.ones(2_000_000), numpy.zeros(20_000)
        names = [str(index) for index in range(200_000)]
        for step in trial.resumable(range(3)):
            changed[12_345] += unchanged[step] * len(names[step])
            batch = unchanged[:1_000_000] * 2
            view = unchanged[5:] if step == 0 else view
            request_pause(trial, step == 0)
            if trial.resumed:
                append_marker(trial, max(path.stat().st_size for path in trial.dir.glob("hopt-checkpoint-*")))
        return changed.sum()
    """
    study = run_program(local_project, body)
    assert study.best.value == 3 and 160_000 < int(read_markers(study)[0]) < 200_000


def test_checkpoint_omits_unchanged_data_that_is_loaded_between_loops(local_project):
    body = """
    import numpy
    def train(hparams, trial):
        total = 0
        for fold in range(3):
            examples, names = numpy.full(3_000_000, fold + 1.0), [f"{fold} {index}" for index in range(200_000)]
            for step in trial.resumable(range(2)):
                total += examples[step] * int(names[step][0])
                request_pause(trial, (fold, step) == (2, 0))
        append_marker(trial, sum(path.stat().st_size for path in trial.dir.glob("hopt-*")))
        return total
    """
    study = run_program(local_project, body)
    assert (study.best.value, len(study.best.attempts), study.best.unrestored_variables) == (16, 2, [])
    assert int(read_markers(study)[0]) < 100_000


def test_random_splits_and_set_order_are_equal_in_every_attempt(local_project, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    monkeypatch.setenv("HOPT_START_METHOD", "spawn")
    body = """
    import numpy, random
    def train(hparams, trial):
        random.seed(time.time_ns())
        append_marker(trial, (random.random(), numpy.random.default_rng().permutation(9).tolist(), list(set("abcdefghijkl"))))
        for step in trial.resumable(range(3)):
            request_pause(trial, step == 0)
    """
    first_marker, second_marker = read_markers(run_program(local_project, body))
    assert first_marker == second_marker


def test_unchanged_data_that_differs_after_resume_is_named(local_project):
    body = """
    import numpy
    def train(hparams, trial):
        features = numpy.frombuffer(os.urandom(100_000), "uint8")
        for step in trial.resumable(range(3)):
            request_pause(trial, step == 0)
        return features.sum()
    """
    assert run_program(local_project, body).best.unrestored_variables == ["features"]


@pytest.mark.parametrize(
    ("resumed_statement", "expected_message"),
    [
        ("tables = [numpy.zeros(4), numpy.zeros(3)]", "`tables[0]` was a numpy.ndarray"),
        ("tables.insert(0, numpy.zeros(3))", "`tables[0]` was a numpy.ndarray"),
        ("tables[1] = tables[0]", "is now the same object as `tables[0]`"),
        ("tables = dict(enumerate(tables))", "`tables` was a builtins.list"),
    ],
)
def test_resume_into_different_objects_fails_with_variable_name(local_project, resumed_statement, expected_message):
    body = f"""
    import numpy
    def train(hparams, trial):
        tables = [numpy.zeros(3), numpy.zeros(3)]
        if trial.resumed:
            {resumed_statement}
        for step in trial.resumable(range(3)):
            tables[0] += 1
            tables[1] += 2
            request_pause(trial, step == 0)
    """
    study = wait_for_completion(local_project.launch_study(SIMULATOR + body.replace("\n    ", "\n")), "failed")
    assert expected_message in study.trials[0].error


def test_resume_with_warm_cache_finds_objects_by_another_path(local_project):
    body = """
    import numpy
    def train(hparams, trial):
        if not trial.resumed:
            raw_table = numpy.zeros(3)
        table = numpy.zeros(3) if trial.resumed else raw_table
        for step in trial.resumable(range(3)):
            table[step] += 1
            request_pause(trial, step == 0)
        return table.sum()
    """
    assert run_program(local_project, body).best.value == 3


def test_files_written_after_finished_folds_keep_their_content(local_project):
    body = """
    import numpy
    def train(hparams, trial):
        for fold in range(3):
            weights = numpy.zeros(1000)
            for step in trial.resumable(range(3)):
                weights += fold + 1
                request_pause(trial, (fold, step) == (2, 0))
            (trial.dir / f"fold-{fold}").write_text(str(weights[0]))
    """
    (trial,) = run_program(local_project, body).trials
    assert [(trial.dir / f"fold-{fold}").read_text() for fold in range(3)] == ["3.0", "6.0", "9.0"]
    assert len(trial.attempts) == 2 and list(trial.dir.glob("hopt-*")) == [trial.checkpoint]


def test_final_checkpoint_loads_without_the_user_classes_and_frees_deleted_models(local_project):
    body = """
    import torch, weakref
    class Network(torch.nn.Linear):
        pass
    class Solver:
        def __init__(self):
            self.model, self.teacher = Network(2, 1), Network(2, 1)
            self.optimizer = torch.optim.Adam(self.model.parameters())
        def run_step(self):
            (self.model(torch.ones(2)) - self.teacher(torch.ones(2)).detach()).backward()
            self.optimizer.step()
    def train(hparams, trial):
        self = Solver()
        self.run_step()
        moment = weakref.ref(self.optimizer.state[self.model.bias]["exp_avg"])
        for step in trial.resumable(range(3)):
            if step == 1:
                self.optimizer = torch.optim.SGD(self.model.parameters())
                append_marker(trial, moment() is None)
            self.run_step()
        torch.nn.init.constant_(self.model.bias, 7)
    """
    study = run_program(local_project, body)
    source = "import sys, torch; content = torch.load(sys.argv[1]); print(list(content), content['model']['bias'])"
    output = subprocess.check_output([sys.executable, "-c", source, study.trials[0].checkpoint], text=True)
    assert output == "['model', '_hopt'] tensor([7.])\n" and read_markers(study) == ["True"]


def test_resume_needs_no_more_device_memory_than_fresh_start(local_project):
    """The live bytes of the ``meta`` device stand for GPU memory."""
    body = """
    import torch, weakref
    from torch.utils._python_dispatch import TorchDispatchMode
    class ByteCounter(TorchDispatchMode):
        sizes, peak_bytes = {}, 0
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_meta and id(storage := result.untyped_storage()) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, id(storage))
            self.peak_bytes = max(self.peak_bytes, sum(self.sizes.values()))
            return result
    def train(hparams, trial):
        trial.exclude_from_checkpoint("counter", "ByteCounter")
        with ByteCounter() as counter:
            model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, device="meta") for _ in range(8)))
            optimizer = torch.optim.Adam(model.parameters())
            for epoch in trial.resumable(range(2)):
                for step in trial.resumable(range(3)):
                    optimizer.zero_grad()
                    model(torch.ones(64, device="meta")).sum().backward()
                    optimizer.step()
                    request_pause(trial, (epoch, step) == (1, 0))
                append_marker(trial, counter.peak_bytes)
    """
    study = run_program(local_project, body)
    fresh_bytes, resumed_bytes = map(int, read_markers(study))
    assert len(study.trials[0].attempts) == 2 and 4 * 8 * 64 * 64 * 4 < resumed_bytes <= fresh_bytes


@pytest.mark.parametrize(
    ("statement", "expected_status", "expected_output"),
    [
        ("total += numpy.random.rand()", 0, "Equal: 10 steps, with 3 pauses."),
        ("total += simulator.advance_time()", 1, "after 2 steps total is 2 instead of 3."),
        ("table += numpy.frombuffer(os.urandom(8), 'uint8')", 1, "even without pauses, after 1 step table is"),
    ],
)
def test_check_resume_names_first_difference(local_project, statement, expected_status, expected_output):
    body = f"""
    import numpy
    def train(hparams, trial):
        simulator, total, table, durations = Simulator(), 0, numpy.zeros(8), []
        for step in trial.resumable(range(20)):
            durations.append(time.time())
            {statement}
            trial.report(total)
        return total + table.sum() + len(durations)
    """
    study = run_program(local_project, body)
    result = local_project.run_hopt("debug", study.path, 0, "--check-resume", expected_status=expected_status)
    assert expected_output in result.stdout
