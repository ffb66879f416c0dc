"""Sums ``scale * (rank + 1)`` over the ranks of a PaddlePaddle job."""

import sys

import paddle

paddle.distributed.init_parallel_env()
total = paddle.to_tensor([float(sys.argv[1]) * (paddle.distributed.get_rank() + 1)])
paddle.distributed.all_reduce(total)
print(f"total={total.item()}")
