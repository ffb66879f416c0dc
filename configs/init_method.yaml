# A program that reads INIT_METHOD, RANK and WORLD, run from an archive that is extracted on each node.
# Create the archive with: tar -czf programs.tar.gz -C configs programs
name: init_method
log_path: runs
command: python {stage}/programs/regression.py {params}
env:
  INIT_METHOD: "tcp://{master_addr}:{master_port}"
  RANK: "{rank}"
  WORLD: "{world_size}"
metric: {name: loss}
space:
  lr: [0.1]
cluster: {nodes: 2, stage: programs.tar.gz, job_time: 30:00}
