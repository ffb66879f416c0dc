# One torchrun process on each node starts that node's ranks. With GPUs, use --nproc-per-node {gpus}.
name: torchrun
log_path: runs
command: >-
  torchrun --nnodes {nodes} --node-rank {node_rank} --nproc-per-node 2
  --master-addr {master_addr} --master-port {master_port}
  configs/programs/regression.py {params}
metric: {name: loss}
space:
  lr: [0.1]
cluster: {nodes: 2, cpus: 2, job_time: 30:00}
