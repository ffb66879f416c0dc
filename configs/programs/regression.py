"""Data-parallel linear regression that does not import hopt.

The rank is read from --rank, from RANK with INIT_METHOD and WORLD, or from the variables that torchrun sets.
"""

import argparse
import os

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--batch_size", type=int, default=64)
parser.add_argument("--rank", type=int)
parser.add_argument("--world_size", type=int)
parser.add_argument("--master")
args = parser.parse_args()

if args.master:
    dist.init_process_group("gloo", f"tcp://{args.master}", rank=args.rank, world_size=args.world_size)
elif "INIT_METHOD" in os.environ:
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD"])
    dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=world_size)
else:
    dist.init_process_group("gloo")

torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), args.lr)
for _ in range(30):
    inputs = torch.randn(args.batch_size, 4)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
if dist.get_rank() == 0:
    print(f"ranks={dist.get_world_size()} loss={loss.item()}")
dist.destroy_process_group()
