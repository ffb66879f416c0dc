"""Checkpointing and reporting for Lightning and the Hugging Face Trainer.

Wherever hopt is installed, Lightning calls the two entry points here for every Trainer. Outside a trial they return no
callback and import nothing.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any


def install_framework_hooks() -> None:
    """Install hopt's hooks in each framework when the trial imports it."""
    from hopt.util.patching import call_after_import

    for package in ("lightning.pytorch", "pytorch_lightning"):
        call_after_import(f"{package}.loggers", _install_logger_hooks)
    call_after_import("transformers.trainer", _install_trainer_hooks)


def _install_logger_hooks(loggers_module: Any) -> None:
    from hopt.integrations.lightning_loggers import install_logger_hooks

    with suppress(AttributeError):  # the callback reports a version that hopt does not support
        install_logger_hooks(loggers_module)


def _install_trainer_hooks(trainer_module: Any) -> None:
    from hopt.integrations.huggingface import install_trainer_hooks

    install_trainer_hooks(trainer_module)


def lightning_callbacks(package: str = "lightning.pytorch") -> list[Any]:
    if "HOPT_ATTEMPT" not in os.environ:
        return []
    from hopt.integrations.lightning import callback_for

    return [callback_for(package)]


def pytorch_lightning_callbacks() -> list[Any]:
    return lightning_callbacks("pytorch_lightning")
