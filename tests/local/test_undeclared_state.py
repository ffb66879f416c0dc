"""A loop that only uses ``trial.resumable`` gives the same result with pauses as without hopt."""

from textwrap import dedent

import pytest
from project import REPOSITORY_ROOT, get_warnings, load_program
from resume_checks import find_inexact_loops, list_loop_names

PLAIN_LOOPS, TORCH_LOOPS = load_program("plain_loops"), load_program("torch_loops")
# These loops import large libraries in every attempt.
SLOW_LOOP_NAMES = [
    "run_pandas_and_scikit_learn",
    "run_torchmetrics",
    "run_accelerate_loader",
    "run_hugging_face_stream",
]


def list_fast_loop_names(source):
    return [name for name in list_loop_names(source) if name not in SLOW_LOOP_NAMES]


def test_plain_loops_with_pauses_match_uninterrupted_run(local_project):
    loop_names = list_fast_loop_names(PLAIN_LOOPS)
    assert find_inexact_loops(local_project, PLAIN_LOOPS, loop_names, [1, 2, 4, 7]) == []


def test_torch_loops_with_pauses_match_uninterrupted_run(local_project):
    loop_names = list_fast_loop_names(TORCH_LOOPS)
    assert find_inexact_loops(local_project, TORCH_LOOPS, loop_names, [3, 4]) == []


@pytest.mark.parametrize("loop_name", SLOW_LOOP_NAMES)
def test_loop_with_library_state_matches_uninterrupted_run(local_project, loop_name):
    assert find_inexact_loops(local_project, PLAIN_LOOPS + TORCH_LOOPS, [loop_name], [5]) == []


def test_loops_on_two_ranks_match_uninterrupted_run(local_project):
    source = load_program("distributed_loops")
    assert find_inexact_loops(local_project, source, list_loop_names(source), [1], rank_count=2) == []


@pytest.mark.parametrize(
    ("package_name", "version"),
    [("lightning.pytorch", None), ("pytorch_lightning", "1.9.5"), ("pytorch_lightning", "2.5.5")],
)
def test_lightning_scripts_match_uninterrupted_run(local_project, monkeypatch, package_name, version):
    if version:
        directory = REPOSITORY_ROOT / f".cache/pytorch-lightning-{version}"
        if not directory.exists():
            requirements = [f"pytorch-lightning=={version}", "setuptools<80"]
            local_project.run_python("-m", "pip", "install", "--no-deps", "--target", directory, *requirements)
        monkeypatch.setenv("PYTHONPATH", str(directory))
    source = load_program("lightning_loops").replace("import lightning.pytorch", f"import {package_name}")
    source += f"assert lightning.__version__.startswith({version or ''!r})\n"
    assert find_inexact_loops(local_project, source, list_loop_names(source), [4] if version else [3, 7]) == []


def test_lightning_script_on_two_ranks_matches_uninterrupted_run(local_project):
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_find_unused_parameters_true"}
    source, loop_names = load_program("lightning_loops", TRAINER_OPTIONS=options), ["run_callbacks_and_logger"]
    assert find_inexact_loops(local_project, source, [*loop_names, "run_several_fits"], [4], rank_count=2) == []


def test_hugging_face_scripts_match_uninterrupted_run(local_project):
    source = load_program("huggingface_loops")
    assert find_inexact_loops(local_project, source, list_loop_names(source), [4]) == []


@pytest.mark.parametrize(
    ("program_name", "loop_name", "statement", "description"),
    [
        (
            "lightning_loops",
            "run_accumulation_only",
            "lightning_hooks._OPAQUE_STRATEGY_NAMES = ('SingleDevice',)",
            "<the state outside Lightning's checkpoint>",
        ),
        (
            "huggingface_loops",
            "run_weights_only",
            "huggingface_hooks._is_sharded = lambda _: True",
            "<the state outside the Trainer's checkpoint>",
        ),
    ],
)
def test_framework_checkpoints_for_sharded_strategies_resume_weights(
    local_project, program_name, loop_name, statement, description
):
    """DeepSpeed and FSDP need a GPU, so ``statement`` selects their kind of checkpoint for a CPU run."""
    source = load_program(program_name) + dedent(f"""
        from hopt.integrations import huggingface as huggingface_hooks, lightning as lightning_hooks
        {statement}
        def run_accumulation_only(loop, step):
            return describe_fit(fit_model(Model(step), accumulate_grad_batches=2, limit_val_batches=2))[0]
        def run_weights_only(loop, step):
            return train_and_describe(build_trainer(step, num_train_epochs=4, eval_strategy="epoch"))[0]
    """)
    assert find_inexact_loops(local_project, source, [loop_name], [4], unrestored_names=[description]) == []


def test_unsupported_lightning_version_runs_without_pauses(local_project):
    program = load_program("lightning_loops") + dedent("""
        lightning.__version__ = "3.0.0"
        def train(hparams, trial):
            return fit_model(Model(lambda: os.kill(os.getpid(), signal.SIGUSR1))).global_step
    """)
    study = local_project.run_study(program)
    assert (study.best.value, len(study.best.attempts)) == (12, 1) and "never paused" in get_warnings(study)
