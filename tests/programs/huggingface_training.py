"""Trains a small GPT-2 with the Hugging Face Trainer and ``HoptCallback``."""

import os
import time

import torch
import transformers
from programs.helpers import append_marker

from hopt.integrations.huggingface import HoptCallback


def train(hparams, trial):
    class MarkerCallback(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            append_marker(trial, state.global_step)
            if "HOPT_BACKEND" not in os.environ and not trial.resumed:
                time.sleep(1)  # The delay lets the test preempt the first attempt.

    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    )
    dataset = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(20, (40, 8))]
    args = transformers.TrainingArguments(
        "shared",
        num_train_epochs=10,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        use_cpu=True,
        disable_tqdm=True,
    )
    callbacks = [MarkerCallback(), HoptCallback("eval_loss")]
    transformers.Trainer(model, args, train_dataset=dataset, eval_dataset=dataset[:8], callbacks=callbacks).train()
    return sum(parameter.sum().item() for parameter in model.parameters())
