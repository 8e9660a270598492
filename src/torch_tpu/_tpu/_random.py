"""Seeds and states of the default generators. None of this starts the plugin."""

from collections.abc import Iterable

import torch
from torch.types import Device

from torch_tpu import _C
from torch_tpu._tpu._devices import device_count, index_of


def _generator(device: Device = None) -> torch.Generator:
    return _C.default_generator(index_of(device))


def manual_seed(seed: int) -> None:
    """Seeds the current device."""
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seeds every device."""
    _C.seed_all_devices(torch.Generator().manual_seed(int(seed)).initial_seed())


def seed() -> None:
    """Gives the current device a random seed."""
    _generator().seed()


def seed_all() -> None:
    """Gives every device the same random seed."""
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    """Returns the current device's seed."""
    return _generator().initial_seed()


def get_rng_state(device: Device = "tpu") -> torch.Tensor:
    """Returns a device's state as 16 bytes on the CPU: the seed, then the offset."""
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    """Returns the state of every device."""
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: Device = "tpu") -> None:
    """Restores a state from `get_rng_state`."""
    _generator(device).set_state(new_state.cpu().contiguous())


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Restores the states from `get_rng_state_all`."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
