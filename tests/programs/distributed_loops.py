"""Loops for several ranks that declare no state. They have the same interface as those of plain_loops.py."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def build_network():
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Dropout(), nn.Linear(300, 2))
    torch.manual_seed(dist.get_rank())
    return network


def train_with_accumulation(loop, step, model, set_synchronization=lambda _: None, epoch_count=3):
    optimizer, dataset = torch.optim.Adam(model.parameters(), 0.01), torch.linspace(-1, 1, 128).view(-1, 4)
    loader, losses = DataLoader(dataset, 4, sampler=DistributedSampler(dataset)), []
    for epoch in loop(range(epoch_count)):
        loader.sampler.set_epoch(epoch)
        for index, inputs in enumerate(loop(loader)):
            set_synchronization(index % 2 == 1)
            (loss := model(inputs).pow(2).mean()).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
            step()
        with torch.no_grad():
            losses.append(model(dataset).sum().item())
    return losses


def run_ddp(loop, step):
    model = DistributedDataParallel(build_network())
    return train_with_accumulation(loop, step, model, lambda flag: setattr(model, "require_backward_grad_sync", flag))


def run_ddp_folds(loop, step):
    results = []
    for _ in loop(range(3)):
        results.append(train_with_accumulation(loop, step, DistributedDataParallel(build_network()), epoch_count=1))
    return results


def run_fsdp(loop, step):
    return train_with_accumulation(loop, step, fully_shard(build_network()))


def run_fsdp_without_gradient_synchronization(loop, step):
    model = fully_shard(build_network())
    return train_with_accumulation(loop, step, model, model.set_requires_gradient_sync)


def run_fsdp_folds(loop, step):
    return [train_with_accumulation(loop, step, fully_shard(build_network()), epoch_count=1) for _ in range(3)]
