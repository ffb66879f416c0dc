# PaddlePaddle reads its rank and endpoints from PADDLE_* environment variables.
# With GPUs, remove PADDLE_DISTRI_BACKEND and set cluster.gpus.
name: paddle
log_path: runs
command: python configs/programs/paddle_sum.py {scale}
env:
  PADDLE_TRAINER_ID: "{rank}"
  PADDLE_TRAINERS_NUM: "{world_size}"
  PADDLE_CURRENT_ENDPOINT: "{endpoint}"
  PADDLE_TRAINER_ENDPOINTS: "{endpoints}"
  PADDLE_MASTER: "{master_addr}:{master_port}"
  FLAGS_selected_gpus: "{local_rank}"
  PADDLE_DISTRI_BACKEND: gloo
metric: {name: total}
space:
  scale: [1, 10]
cluster: {nodes: 2, job_time: 30:00}
