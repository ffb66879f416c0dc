"""Scripts for the Hugging Face Trainer that do not call hopt. They have the interface of plain_loops.py."""

import os

import datasets
import torch
from transformers import EarlyStoppingCallback, GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


def build_trainer(step, output_name="output", callbacks=(), is_streaming=False, **options):
    class StepCallback(TrainerCallback):
        def on_step_begin(self, *_, **__):
            step()

    model = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(20, (12, 8)).tolist()]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset().shuffle(seed=0, buffer_size=5)
    defaults = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 2, "report_to": []}
    output_directory = os.path.join(os.environ["HOPT_TRIAL_DIR"], output_name)
    trainer = Trainer(
        model,
        TrainingArguments(output_directory, use_cpu=True, learning_rate=0.01, **defaults | options),
        train_dataset=stream if is_streaming else rows,
        eval_dataset=rows[:2],
        callbacks=[StepCallback(), *callbacks],
        compute_metrics=lambda _: {"score": abs(trainer.state.epoch - 2)},
    )
    return trainer


def train_and_describe(trainer):
    training_loss = trainer.train(get_last_checkpoint(trainer.args.output_dir)).training_loss
    history = [
        {name: value for name, value in entry.items() if not name.endswith(("runtime", "per_second"))}
        for entry in trainer.state.log_history
    ]
    weight_sum = sum(weight.double().sum().item() for weight in trainer.model.parameters())
    return weight_sum, training_loss, history, sorted(os.listdir(trainer.args.output_dir))


def run_best_model_and_early_stopping(loop, step):
    trainer = build_trainer(
        step,
        callbacks=[EarlyStoppingCallback(2)],
        num_train_epochs=9,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="score",
        greater_is_better=False,
        lr_scheduler_type="reduce_lr_on_plateau",
    )
    return train_and_describe(trainer)


def run_several_trainers(loop, step):
    return [train_and_describe(build_trainer(step, f"fold-{fold}", num_train_epochs=2)) for fold in range(2)]


def run_streaming_dataset(loop, step):
    return train_and_describe(build_trainer(step, is_streaming=True, max_steps=11, eval_strategy="steps", eval_steps=4))
