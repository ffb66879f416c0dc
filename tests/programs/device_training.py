"""Training loops whose resume depends on tensor addresses or on CUDA state."""

import os
import signal

import torch

DEVICE = "cpu"
LOOP_NAME = "tensor_lr"
STEP_COUNT = 10
PAUSE_STEPS = (3, 6)


def train(hparams, trial):
    def iterate_steps():
        for step in trial.resumable(range(STEP_COUNT)):
            yield step
            if hparams.should_pause and step in PAUSE_STEPS:
                os.kill(os.getpid(), signal.SIGUSR1)

    torch.manual_seed(0)
    torch.backends.cudnn.deterministic = True
    return globals()[f"train_with_{LOOP_NAME}"](trial, iterate_steps)


def run_step(model, optimizer, inputs):
    optimizer.zero_grad(set_to_none=False)
    outputs = model(inputs)
    (outputs[0] if isinstance(outputs, tuple) else outputs).pow(2).mean().backward()
    optimizer.step()


def sum_weights(model):
    return sum(parameter.double().abs().sum().item() for parameter in model.parameters())


def train_with_tensor_lr(trial, iterate_steps, should_nest=False):
    model, lr = torch.nn.Linear(8, 8, device=DEVICE), torch.tensor(0.01, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    group = optimizer.param_groups[0]
    trial.track(model=model, optimizer={"adam": optimizer} if should_nest else optimizer)
    for step in iterate_steps():
        lr.mul_(0.8)
        group["weight_decay"] = 0.1 * step
        run_step(model, optimizer, torch.randn(4, 8, device=DEVICE))
    return sum_weights(model)


def train_with_tensor_lr_in_dict(trial, iterate_steps):
    return train_with_tensor_lr(trial, iterate_steps, should_nest=True)


def train_with_reassigned_lr(trial, iterate_steps):
    """Reassign the group's lr. The initial lr tensor is also ``base_lr``, which a restore must not overwrite."""
    model, base_lr = torch.nn.Linear(8, 8, device=DEVICE), torch.tensor(0.01, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), base_lr, fused=True)
    trial.track(model=model, optimizer=optimizer)
    for step in iterate_steps():
        run_step(model, optimizer, torch.randn(4, 8, device=DEVICE))
        optimizer.param_groups[0]["lr"] = base_lr / (step + 2)
    return sum_weights(model)


def train_with_deeply_nested_state(trial, iterate_steps):
    model = torch.nn.Linear(8, 8, device=DEVICE)
    state = {"generator": {"model": model, "optimizer": torch.optim.Adam(model.parameters())}}
    trial.track(state=state)
    for _ in iterate_steps():
        run_step(**state["generator"], inputs=torch.randn(4, 8, device=DEVICE))
    return sum_weights(state["generator"]["model"])


def train_with_held_references(trial, iterate_steps):
    """Reads optimizer state and gradients through references from before the loop, as a CUDA graph does."""
    model = torch.nn.Linear(8, 8, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    run_step(model, optimizer, torch.ones(4, 8, device=DEVICE))
    tensors = [model.weight.grad, *optimizer.state[model.weight].values()]
    trial.track(model=model, optimizer=optimizer)
    for _ in iterate_steps():
        run_step(model, optimizer, torch.randn(4, 8, device=DEVICE))
    return sum(tensor.double().abs().sum().item() for tensor in tensors)


def train_with_cuda_graph(trial, iterate_steps):
    model, inputs = torch.nn.Linear(64, 64, device=DEVICE), torch.zeros(8, 64, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, capturable=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        run_step(model, optimizer, inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run_step(model, optimizer, inputs)
    trial.track(model=model, optimizer=optimizer)
    for _ in iterate_steps():
        inputs.normal_()
        graph.replay()
    return sum_weights(model)


def train_with_lazy_initialization(trial, iterate_steps):
    trial.track(samples=(samples := []))
    for _ in iterate_steps():
        samples.append(torch.rand((), device=DEVICE).item())
    return sum(samples)


def train_with_side_stream(trial, iterate_steps):
    total, stream = torch.zeros(1, device=DEVICE), torch.cuda.Stream()
    trial.track(total=total)
    for _ in iterate_steps():
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(400_000_000)  # The delay, in cycles, keeps the addition queued at the safe point.
            total += 1
    torch.cuda.synchronize()
    return total.item()


def train_with_lstm_dropout(trial, iterate_steps):
    model = torch.nn.LSTM(16, 16, num_layers=2, dropout=0.3, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    trial.track(model=model, optimizer=optimizer)
    for _ in iterate_steps():
        run_step(model, optimizer, torch.randn(8, 4, 16, device=DEVICE))
    return sum_weights(model)


def train_with_memory_tracking(trial, iterate_steps, should_nest=False):
    """Returns the last attempt's peak GPU memory in MiB."""
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False, device=DEVICE) for _ in range(16)))
    objects = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), fused=True)}
    trial.track(**({"objects": objects} if should_nest else objects))
    for _ in iterate_steps():
        run_step(model, objects["optimizer"], torch.randn(4, 1024, device=DEVICE))
    return torch.cuda.max_memory_allocated() >> 20


def train_with_memory_tracking_and_dict(trial, iterate_steps):
    return train_with_memory_tracking(trial, iterate_steps, should_nest=True)
