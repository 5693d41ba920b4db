"""Weights & Biases, for the option wandb_log. It gets the config and the rows of log.csv, and no text."""

import uuid
from pathlib import Path
from typing import Any

from checkpoint import Stats
from extras.options import Config
from system import InputError


def start(cfg: Config, stats: Stats) -> Any:
    """The run there, as a context manager. A resumed run goes on under the same id."""
    try:
        import wandb
    except ImportError:
        raise InputError("wandb_log needs a package that is optional; run: pip install wandb") from None
    stats.wandb_id = stats.wandb_id or uuid.uuid4().hex[:8]
    try:
        return wandb.init(
            project=cfg.wandb_project,
            name=cfg.wandb_run_name or Path(cfg.out_dir).name,
            id=stats.wandb_id,
            resume="allow",
            config=vars(cfg),
            settings=wandb.Settings(console="off"),  # the console shows a sample, which may quote the training text
        )
    except wandb.Error as error:
        raise InputError(f"wandb could not start ({error}); run `wandb login`, or set WANDB_MODE=offline") from error
