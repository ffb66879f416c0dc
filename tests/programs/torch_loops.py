"""Training loops that declare no state. They have the same interface as those of plain_loops.py."""

import copy
import itertools
import random

import numpy
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

DEVICE = "cpu"


class NoisyDataset(Dataset):
    def __init__(self):
        self.rng = numpy.random.default_rng(0)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.randn(4) + index + random.random() + numpy.random.rand() + self.rng.random()


class ShuffledStream(IterableDataset):
    def __iter__(self):
        buffer = []
        for index in range(12):
            buffer.append(torch.full((4,), float(index)))
            if len(buffer) == 4:
                yield buffer.pop(int(torch.randint(4, ())))
        yield from buffer


class RandomBatchSampler:
    def __iter__(self):
        for _ in range(6):
            yield torch.randint(12, (3,)).tolist()


def build_model():
    model = nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Dropout(0.2), nn.Linear(300, 1)).to(DEVICE)
    return model, torch.optim.Adam(model.parameters(), 0.01)


def train_step(model, optimizer, inputs=None):
    inputs = torch.randn(6, 4, device=DEVICE) if inputs is None else inputs.to(DEVICE)
    optimizer.zero_grad()
    (loss := model(inputs).pow(2).mean()).backward()
    optimizer.step()
    return loss


def sum_weights(*models):
    return [sum(tensor.double().abs().sum().item() for tensor in model.state_dict().values()) for model in models]


def train_epochs(loop, step, loader, epoch_count=3):
    model, optimizer = build_model()
    for _ in loop(range(epoch_count)):
        for inputs in loop(loader):
            train_step(model, optimizer, inputs)
            step()
    return sum_weights(model)


def run_best_weights_and_average(loop, step):
    (model, optimizer), best_loss, best_weights, total_loss = build_model(), float("inf"), None, 0
    for index in loop(range(10)):
        total_loss += (loss := train_step(model, optimizer))
        if loss < best_loss:
            best_loss, best_weights = loss.item(), copy.deepcopy(model.state_dict())
        if index == 1:
            average, live_weights = torch.optim.swa_utils.AveragedModel(model), model.state_dict()
        if index >= 1:
            average.update_parameters(model)
        step()
    model.load_state_dict(best_weights)
    return sum_weights(model, average), total_loss.item(), live_weights["0.weight"].sum().item()


def run_state_keyed_by_id(loop, step):
    model, optimizer = build_model()
    totals, averages = {id(weight): torch.zeros_like(weight) for weight in model.parameters()}, {}
    for _ in loop(range(10)):
        train_step(model, optimizer)
        for weight in model.parameters():
            totals[id(weight)] += weight.detach()
            averages[id(weight)] = 0.5 * averages.get(id(weight), 0) + weight.sum().item()
        step()
    return [total.sum().item() for total in totals.values()], list(averages.values())


def run_phases_at_top_of_epoch(loop, step):
    model, _ = build_model()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[3].parameters(), 0.01, momentum=0.9)
    for epoch in loop(range(4)):
        if epoch == 1:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters()})
            model[2].register_forward_hook(lambda module, inputs, outputs: outputs * (1 + epoch))  # noqa: B023
        if epoch == 2:
            optimizer = torch.optim.AdamW(model.parameters(), 0.02)
            scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
            model[2].register_forward_hook(lambda module, inputs, outputs: outputs + 1)
        for _ in loop(range(3)):
            train_step(model, optimizer)
            if epoch >= 2:
                scheduler.step()
            step()
    return sum_weights(model)


def run_nested_schedulers_and_accumulation(loop, step):
    models = {"generator": [build_model()]}
    optimizer = models["generator"][0][1]
    warmup = lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    )
    schedulers = {"generator": [lr_scheduler.SequentialLR(optimizer, [warmup, lr_scheduler.StepLR(optimizer, 1)], [2])]}
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**20, growth_interval=1)
    for index in loop(range(12)):
        with torch.autocast(DEVICE, torch.bfloat16):
            scaler.scale(models["generator"][0][0](torch.randn(6, 4, device=DEVICE)).pow(2).mean()).backward()
        if index % 3 == 2:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedulers["generator"][0].step()
        step()
    return sum_weights(models["generator"][0][0]), scaler.get_scale()


def run_folds_in_resumable_loop(loop, step):
    def run_fold():
        model, optimizer = build_model()
        for _ in loop(range(2)):
            train_step(model, optimizer)
            step()
        return sum_weights(model)

    results = []
    for _ in loop(range(3)):
        results.append([run_fold() for _ in range(2)])
    return results


def run_tensor_views_and_parametrizations(loop, step):
    model, optimizer = build_model()
    array, lazy_layer, embedding = numpy.zeros(400), nn.LazyLinear(3), nn.Embedding(9, 2, sparse=True)
    for index in loop(range(10)):
        if index == 1:
            first_row, shared_tensor = model[0].weight.data[0], torch.from_numpy(array[100:])
            nn.utils.parametrizations.spectral_norm(model[3])
        if index >= 1:
            first_row *= 0.9
            shared_tensor += lazy_layer(torch.ones(2)).sum().item()
        model[0].bias.data = model[0].bias.data + 0.1
        embedding(torch.tensor([index % 3])).sum().backward()
        train_step(model, optimizer)
        step()
    return sum_weights(model, lazy_layer), array.sum(), embedding.weight.grad.to_dense().tolist()


def run_backward_through_several_steps(loop, step):
    cell = nn.GRUCell(4, 4, device=DEVICE)
    optimizer, hidden, loss = torch.optim.SGD(cell.parameters(), 0.1), torch.zeros(1, 4, device=DEVICE), 0
    for index in loop(range(12)):
        hidden = cell(torch.randn(1, 4, device=DEVICE), hidden)
        loss += hidden.pow(2).sum()
        if index % 2:
            loss.backward()
            optimizer.step()
            hidden, loss = hidden.detach(), 0
        step()
    return sum_weights(cell)


def run_torchmetrics(loop, step):
    import torchmetrics

    metrics = torchmetrics.MetricCollection([torchmetrics.MeanSquaredError(), torchmetrics.SpearmanCorrCoef()])
    for index in loop(range(10)):
        if index == 1:
            mean_metric = torchmetrics.MeanMetric()
        metrics.update(torch.randn(3), torch.randn(3))
        if index >= 1:
            mean_metric.update(index)
        step()
    return {name: value.item() for name, value in metrics.compute().items()}, mean_metric.compute().item()


def run_loader_with_workers(loop, step):
    return train_epochs(loop, step, DataLoader(NoisyDataset(), 3, shuffle=True, num_workers=2))


def run_persistent_workers(loop, step):
    return train_epochs(loop, step, DataLoader(NoisyDataset(), 4, shuffle=True, num_workers=2, persistent_workers=True))


def run_streaming_dataset(loop, step):
    return train_epochs(loop, step, DataLoader(ShuffledStream(), 3))


def run_streaming_dataset_with_persistent_workers(loop, step):
    return train_epochs(loop, step, DataLoader(ShuffledStream(), 4, num_workers=1, persistent_workers=True))


def run_custom_sampler(loop, step):
    return train_epochs(loop, step, DataLoader(NoisyDataset(), batch_sampler=RandomBatchSampler(), num_workers=1), 2)


def run_stateful_loader(loop, step):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return train_epochs(loop, step, StatefulDataLoader(NoisyDataset(), 3, shuffle=True))


def run_accelerate_loader(loop, step):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(
        cpu=DEVICE == "cpu",
        gradient_accumulation_steps=3,
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),
    )
    model, optimizer, loader = accelerator.prepare(*build_model(), DataLoader(NoisyDataset(), 3, shuffle=True))
    for _ in loop(range(3)):
        for inputs in loop(loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(inputs).pow(2).mean())
                optimizer.step()
                optimizer.zero_grad()
            step()
    return sum_weights(model)


def run_hugging_face_stream(loop, step):
    import datasets

    dataset = datasets.Dataset.from_dict({"id": range(6)}).to_iterable_dataset(2).shuffle(seed=0, buffer_size=3)
    example_ids = []
    for epoch in loop(range(2)):
        dataset.set_epoch(epoch)
        for example in loop(dataset):
            example_ids.append(example["id"])
            step()
    return example_ids


def run_live_loader_iterators(loop, step):
    def cycle_batches(loader):
        while True:
            for batch in loader:  # noqa: UP028
                yield batch

    model, optimizer = build_model()
    loader = DataLoader(NoisyDataset(), 4, shuffle=True)
    batches, cycled_batches = iter(loader), cycle_batches(DataLoader(NoisyDataset(), 6, shuffle=True, num_workers=1))
    cached_batches = itertools.cycle(DataLoader(NoisyDataset(), 3, shuffle=True))
    for _ in loop(range(10)):
        train_step(model, optimizer)
        if (inputs := next(batches, None)) is None:
            inputs = next(batches := iter(loader))
        train_step(model, optimizer, torch.cat([inputs, next(cycled_batches), next(cached_batches)]))
        step()
    return sum_weights(model)


def run_zipped_loaders(loop, step):
    model, optimizer = build_model()
    loaders = [DataLoader(NoisyDataset(), 3, shuffle=True) for _ in range(2)]
    for _ in loop(range(3)):
        for index, (inputs, other_inputs) in loop(enumerate(zip(*loaders, strict=True))):
            train_step(model, optimizer, inputs + index * other_inputs)
            step()
    return sum_weights(model)


def run_unused_autograd_graphs(loop, step):
    (model, optimizer), activations, best_loss = build_model(), {}, float("inf")
    model[0].register_forward_hook(lambda module, inputs, outputs: activations.update(first=outputs))
    for index in loop(range(12)):
        train_step(model, optimizer)
        validation_loss = model(torch.ones(2, 4, device=DEVICE)).pow(2).mean()
        best_loss = validation_loss if index == 0 else best_loss
        step()
    return sum_weights(model), best_loss.item(), activations["first"].sum().item()
