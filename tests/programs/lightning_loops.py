"""Lightning scripts that do not call hopt. They have the same interface as the loops of plain_loops.py."""

import os
from pathlib import Path

import lightning.pytorch as lightning
import torch
import torchmetrics
from torch.utils.data import DataLoader

TRAINER_OPTIONS = {"accelerator": "cpu"}


class Model(lightning.LightningModule):
    def __init__(self, step, lr=0.05):
        super().__init__()
        self.count_step, self.lr, self.events = step, lr, []
        self.body, self.head = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout()), torch.nn.Linear(8, 1)
        self.mean_loss = torchmetrics.MeanMetric()

    def training_step(self, inputs, batch_index):
        self.count_step()
        self.mean_loss.update(loss := self.head(self.body(inputs)).pow(2).mean())
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("mean_loss", self.mean_loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, inputs, batch_index):
        self.log("val_loss", abs(self.current_epoch - 1.0) + 1e-3 * torch.rand(()))

    def on_validation_epoch_end(self):
        self.events.append((self.global_step, self.trainer.optimizers[0].param_groups[0]["lr"]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([weight for weight in self.parameters() if weight.requires_grad], self.lr)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_loss"}}


class Finetuning(lightning.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body)

    def finetune_function(self, module, epoch, optimizer, *_):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body, optimizer)


def fit_model(model, **options):
    defaults = {"max_epochs": 4, "logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = lightning.Trainer(default_root_dir=os.environ["HOPT_TRIAL_DIR"], **defaults | TRAINER_OPTIONS | options)
    dataset = torch.linspace(-1, 1, 48 * trainer.world_size).view(-1, 4)
    trainer.fit(model, DataLoader(dataset, 4, shuffle=True), DataLoader(dataset, 6))
    return trainer


def describe_fit(trainer):
    model = trainer.lightning_module
    metrics = {name: value.item() for name, value in sorted(trainer.callback_metrics.items())}
    return sum(weight.double().sum().item() for weight in model.parameters()), model.events, metrics


def run_callbacks_and_logger(loop, step):
    checkpoint_callback = lightning.callbacks.ModelCheckpoint(monitor="val_loss")
    callbacks = [checkpoint_callback, lightning.callbacks.EarlyStopping("val_loss", patience=2), Finetuning()]
    logger = lightning.loggers.CSVLogger(os.environ["HOPT_TRIAL_DIR"], flush_logs_every_n_steps=2)
    trainer = fit_model(
        Model(step), callbacks=callbacks, logger=logger, log_every_n_steps=1, enable_checkpointing=True, max_epochs=9
    )
    best_path = os.path.relpath(checkpoint_callback.best_model_path, logger.save_dir)
    history = Path(logger.log_dir, "metrics.csv").read_text() if trainer.is_global_zero else None
    return describe_fit(trainer), best_path, history


def run_accumulation_and_validation_interval(loop, step):
    return describe_fit(fit_model(Model(step), accumulate_grad_batches=2, val_check_interval=2, max_time="00:01:00:00"))


def run_weight_averaging(loop, step):
    callback = lightning.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1, device="cpu")
    return describe_fit(fit_model(Model(step), callbacks=[callback]))


def run_several_fits(loop, step):
    model, results = Model(step), []
    for _ in range(2):
        trainer = fit_model(model, max_epochs=1, logger=True, enable_checkpointing=True)
        results.append((describe_fit(trainer), trainer.is_global_zero and trainer.logger.version))
    return results, describe_fit(fit_model(Model(step), max_epochs=2))


def run_fits_in_resumable_loop(loop, step):
    results = []
    for _ in loop(range(2)):
        logger = lightning.loggers.CSVLogger(os.environ["HOPT_TRIAL_DIR"])
        trainer = fit_model(Model(step), max_epochs=2, logger=logger)
        results.append((describe_fit(trainer), trainer.is_global_zero and logger.version))
    return results


def run_reloaded_loaders(loop, step):
    class CurriculumModel(Model):
        def train_dataloader(self):
            return DataLoader(torch.linspace(0, 1 + self.current_epoch, 48).view(-1, 4), 4, shuffle=True)

        def val_dataloader(self):
            return DataLoader(torch.ones(2, 4))

    options = {"max_epochs": 4, "logger": False, "enable_checkpointing": False, "reload_dataloaders_every_n_epochs": 1}
    trainer = lightning.Trainer(**options | TRAINER_OPTIONS)
    trainer.fit(CurriculumModel(step))
    return describe_fit(trainer)
