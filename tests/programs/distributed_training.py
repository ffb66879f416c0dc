"""Trains on several ranks with DistributedDataParallel or, if ``IS_SHARDED``, with FSDP."""

import os
import signal
import time

import submitit
import torch
import torch.distributed as dist
from programs.helpers import append_marker

IS_SHARDED = False
INTERRUPT_AT = None  # The (epoch, batch index, rank) at which that rank sends itself SIGTERM.


def train(hparams, trial):
    dist.init_process_group("gloo")
    job = submitit.JobEnvironment()
    assert (
        (job.global_rank, job.num_tasks) == (trial.rank, trial.world_size) == (dist.get_rank(), dist.get_world_size())
    )
    print(f"rank={trial.rank} lr={hparams.lr}")
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 512), torch.nn.BatchNorm1d(512), torch.nn.Dropout(), torch.nn.Linear(512, 1)
    )
    if IS_SHARDED:
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        fully_shard(model)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), hparams.lr, momentum=0.9)
    dataset = torch.randn(40 * trial.world_size, 8, generator=torch.Generator().manual_seed(0))
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = torch.utils.data.DataLoader(dataset, batch_size=4, sampler=sampler, num_workers=int(trial.world_size < 4))
    rank_state = {"total_loss": 0.0}
    trial.track(model=model, optimizer=optimizer, rank_state=rank_state)
    for epoch in trial.resumable(range(8)):
        sampler.set_epoch(epoch)
        for batch_index, inputs in trial.resumable(enumerate(loader)):
            optimizer.zero_grad()
            loss = (model(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean()
            loss.backward()
            optimizer.step()
            if (epoch, batch_index, trial.rank) == INTERRUPT_AT:
                os.kill(os.getpid(), signal.SIGTERM)
            rank_state["total_loss"] += loss.item()
            if trial.rank == 0:
                append_marker(trial, 10 * epoch + batch_index)
                time.sleep(0 if os.path.exists("unblock") or "HOPT_BACKEND" in os.environ else 1)
        if trial.rank == 0:
            trial.report(loss, step=epoch)
    dist.all_reduce(total_loss := torch.tensor(rank_state["total_loss"]))
    dist.destroy_process_group()
    return total_loss
