#!/bin/bash
# A mock training program in a language other than Python: it prints its metric and writes its own checkpoint.
#   descend.sh RATE EPOCHS CHECKPOINT_DIRECTORY [SECONDS_PER_EPOCH]
rate=$1 epoch_count=$2 checkpoint_file=$3/epoch
stop=
trap 'stop=1' USR1 TERM

for ((epoch = $(cat "$checkpoint_file" 2>/dev/null || echo 0) + 1; epoch <= epoch_count; epoch++)); do
  sleep "${4:-0.05}"
  awk -v rate="$rate" -v epoch=$epoch 'BEGIN { print "epoch=" epoch, "val_loss=" (rate - 0.3) ^ 2 + 1 / epoch }'
  if [[ $stop ]]; then
    echo $epoch >"$checkpoint_file"
    exit
  fi
done
