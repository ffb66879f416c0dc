# A batch size x learning rate grid, each trial on two nodes, for a program that takes its rank as an argument.
name: rank_arguments
log_path: runs
command: >-
  python configs/programs/regression.py {params}
  --rank {rank} --world_size {world_size} --master {master_addr}:{master_port}
metric: {name: loss}
space:
  batch_size: [64, 1024]
  lr: [0.1, 0.001]
search: {nb_workers: 2}
cluster: {nodes: 2, job_time: 30:00}
