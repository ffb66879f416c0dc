"""A resume restores tensors in place, and also restores CUDA state. The CUDA cases are skipped without a GPU."""

import pytest
import torch
from project import load_program
from resume_checks import find_inexact_loops, list_loop_names

from hopt.util.host_resources import get_visible_gpus

GPU_IDS = get_visible_gpus()[:1] if torch.version.cuda else []
PORTABLE_LOOPS = ["tensor_lr", "tensor_lr_in_dict", "reassigned_lr", "held_references"]
CPU_LOOPS = ["deeply_nested_state"]
CUDA_LOOPS = [
    "cuda_graph",
    "lazy_initialization",
    "side_stream",
    "lstm_dropout",
    "memory_tracking",
    "memory_tracking_and_dict",
]


def assert_resume_matches_uninterrupted_run(project, loop_name, device):
    program = load_program("device_training", DEVICE=device, LOOP_NAME=loop_name)
    uninterrupted_trial, resumed_trial = project.run_study(program, {"should_pause": [False, True]}).trials
    assert (uninterrupted_trial.state, len(resumed_trial.attempts)) == ("completed", 3)
    assert resumed_trial.value == uninterrupted_trial.value


@pytest.mark.parametrize("loop_name", PORTABLE_LOOPS + CPU_LOOPS)
def test_resume_on_cpu_matches_uninterrupted_run(local_project, loop_name):
    assert_resume_matches_uninterrupted_run(local_project, loop_name, "cpu")


@pytest.mark.skipif(not GPU_IDS, reason="requires a CUDA GPU")
@pytest.mark.parametrize("loop_name", PORTABLE_LOOPS + CUDA_LOOPS)
def test_resume_on_cuda_matches_uninterrupted_run(local_project, monkeypatch, loop_name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPU_IDS[0])
    assert_resume_matches_uninterrupted_run(local_project, loop_name, "cuda")


@pytest.mark.skipif(not GPU_IDS, reason="requires a CUDA GPU")
def test_undeclared_state_on_cuda_matches_uninterrupted_run(local_project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", GPU_IDS[0])
    source = load_program("torch_loops", DEVICE="cuda")
    loop_names = [name for name in list_loop_names(source) if "hugging_face" not in name and "stateful" not in name]
    assert find_inexact_loops(local_project, source, loop_names, [4]) == []
