"""Training functions that implement submitit's Checkpointable protocol."""

import pytest
from project import get_causes, get_warnings, read_markers, wait_for_completion

STEP_MARKERS = [str(step) for step in range(6)]

# The trial signals its own process once during each step in hparams.interrupt_at.
TRAINER_TEMPLATE = """
import random
import submitit

class Trainer({base_class}):
    def __init__(self):
        self.step, self.total, self.rng = 0, 0.0, random.Random(0)

    def __call__(self, hparams, trial):
        if self.step == 0:
            random.seed(0)
        while self.step < 6:
            if self.step in hparams.interrupt_at and not (trial.dir / f"interrupted-{{self.step}}").exists():
                (trial.dir / f"interrupted-{{self.step}}").touch()
                os.kill(os.getpid(), signal.{signal_name})
            append_marker(trial, self.step)
            self.total = self.total / 2 + self.rng.random() + random.random()
            self.step += 1
            trial.report(self.total)
        return self.total

    {methods}

train = Trainer()
"""


def build_trainer_source(methods="", base_class="submitit.helpers.Checkpointable", signal_name="SIGTERM"):
    return TRAINER_TEMPLATE.format(methods=methods.strip(), base_class=base_class, signal_name=signal_name)


SUBMITIT_CHECKPOINT_METHOD = """
    def __submitit_checkpoint__(self, hparams, trial):
        return submitit.helpers.DelayedSubmission(self, hparams, trial=trial)
"""


@pytest.mark.parametrize(
    ("program", "settings"),
    [
        pytest.param(build_trainer_source(), {}, id="subclass"),
        pytest.param(build_trainer_source(SUBMITIT_CHECKPOINT_METHOD, base_class="object"), {}, id="method"),
        pytest.param(build_trainer_source(), {"rerun_script": False}, id="pickled function"),
        pytest.param(
            build_trainer_source(signal_name="SIGKILL"), {"checkpoint_every_minutes": 0}, id="periodic checkpoint"
        ),
    ],
)
def test_checkpointable_when_interrupted_equals_uninterrupted_run(local_project, program, settings):
    study = local_project.run_study(program, {"interrupt_at": [[], [1, 3]]}, settings=settings)
    uninterrupted_trial, interrupted_trial = study.trials
    assert (len(uninterrupted_trial.attempts), len(interrupted_trial.attempts)) == (1, 3)
    assert (interrupted_trial.value, interrupted_trial.curve) == (uninterrupted_trial.value, uninterrupted_trial.curve)
    assert read_markers(study, interrupted_trial.number) == STEP_MARKERS


def test_checkpointable_with_optimizer_is_saved_after_optimizer_step(local_project):
    program = """
    import submitit, torch

    class Trainer(submitit.helpers.Checkpointable):
        model = None

        def __call__(self, hparams, trial):
            if self.model is None:
                torch.manual_seed(0)
                self.model, self.step = torch.nn.Linear(2, 1), 0
                self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
            while self.step < 6:
                append_marker(trial, self.step)
                if self.step == hparams.interrupt_at:
                    os.kill(os.getpid(), signal.SIGTERM)
                self.optimizer.zero_grad()
                self.model(torch.full((2,), float(self.step))).pow(2).sum().backward()
                self.step += 1
                self.optimizer.step()
            return self.model.weight.sum()

    train = Trainer()
    """
    study = local_project.run_study(program, {"interrupt_at": [-1, 2]}, nb_workers=1)
    uninterrupted_trial, interrupted_trial = study.trials
    assert (len(interrupted_trial.attempts), interrupted_trial.value) == (2, uninterrupted_trial.value)
    assert read_markers(study, interrupted_trial.number) == STEP_MARKERS


def test_submission_of_another_function_is_run_by_every_later_attempt(local_project):
    methods_source = """
    def checkpoint(self, hparams, trial):
        def finish_training(trial, first_step):
            trial.track(state={})
            for step in trial.resumable(range(first_step, 6)):
                append_marker(trial, step)
                if step == 3:
                    os.kill(os.getpid(), signal.SIGTERM)
            return 42

        return submitit.helpers.DelayedSubmission(finish_training, trial, first_step=self.step)
    """
    study = local_project.run_study(build_trainer_source(methods_source), {"interrupt_at": [[1]]})
    assert (study.best.value, len(study.best.attempts), read_markers(study)) == (42, 3, STEP_MARKERS)


def test_checkpoint_method_returning_none_does_not_pause_trial(local_project):
    program = build_trainer_source("def checkpoint(self, hparams, trial): return None")
    study = local_project.run_study(program, {"interrupt_at": [[1]]})
    assert (get_causes(study.best), read_markers(study)) == (["result"], STEP_MARKERS)
    assert study.best.checkpoint is None and "returned None" in get_warnings(study)


def test_checkpoint_method_returning_none_keeps_previous_checkpoint(local_project):
    methods_source = """
    def checkpoint(self, *args):
        return super().checkpoint(*args) if self.step <= 2 else None
    """
    program = build_trainer_source(methods_source, signal_name="SIGKILL")
    study = local_project.run_study(program, {"interrupt_at": [[4]]}, settings={"checkpoint_every_minutes": 0})
    assert read_markers(study) == [*STEP_MARKERS[:4], *STEP_MARKERS[2:]]


def test_checkpoint_method_returning_other_type_fails_trial(local_project):
    program = build_trainer_source("def checkpoint(self, hparams, trial): return 'model.pt'")
    study = local_project.launch_study(program, {"interrupt_at": [[]]}, settings={"checkpoint_every_minutes": 0})
    assert "DelayedSubmission or None, not 'model.pt'" in wait_for_completion(study, "failed").trials[0].error


def test_plain_function_does_not_import_submitit(local_project):
    study = local_project.run_study("def train(hparams): return float('submitit' in sys.modules)")
    assert study.best.value == 0


def test_checkpointable_retried_with_current_code_runs_new_methods(local_project):
    program = build_trainer_source().replace("self.step += 1", "self.step += 1; assert self.step < 4")
    script = local_project.write_launcher(program, {"interrupt_at": [[1]]})
    local_project.run_python(script)
    study = wait_for_completion(local_project.open_study(), "failed")
    script.write_text(script.read_text().replace("; assert self.step < 4", ""))
    study.retry(current_code=True)
    assert read_markers(wait_for_completion(study)) == ["0", "1", "2", "3", "2", "3", "4", "5"]


def test_checkpointable_that_tracks_state_is_not_pickled(local_project):
    program = """
    import submitit, threading

    class Trainer(submitit.helpers.Checkpointable):
        def __call__(self, hparams, trial):
            self.lock, steps = threading.Lock(), []
            trial.track(steps=steps)
            for step in trial.resumable(range(4)):
                steps.append(step)
                if step == 1:
                    os.kill(os.getpid(), signal.SIGUSR1)
            return sum(steps)

    train = Trainer()
    """
    (trial,) = local_project.run_study(program).trials
    assert (trial.value, len(trial.attempts)) == (6, 2)
