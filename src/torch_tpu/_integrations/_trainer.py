"""Trainer does not save the device's random state, so dropout would differ after resuming."""

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from torch_tpu import _tpu


def adapt(trainer: ModuleType) -> None:
    save, load = trainer.Trainer._save_rng_state, trainer.Trainer._load_rng_state

    def path_in(checkpoint: str, self: Any) -> Path:
        return Path(checkpoint, f"rng_state_tpu_{self.args.process_index}.pth")

    @functools.wraps(save)
    def save_too(self: Any, output_dir: str, *arguments: Any, **options: Any) -> None:
        save(self, output_dir, *arguments, **options)
        if self.args.device.type == "tpu":
            torch.save(_tpu.get_rng_state(self.args.device), path_in(output_dir, self))

    @functools.wraps(load)
    def load_too(self: Any, checkpoint: str | None, *arguments: Any, **options: Any) -> None:
        load(self, checkpoint, *arguments, **options)
        if checkpoint and self.args.device.type == "tpu" and path_in(checkpoint, self).exists():
            _tpu.set_rng_state(torch.load(path_in(checkpoint, self)), self.args.device)

    trainer.Trainer._save_rng_state, trainer.Trainer._load_rng_state = save_too, load_too
