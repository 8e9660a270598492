"""Seeds and states of the default generators. None of this starts the plugin."""

from collections.abc import Iterable

import torch
from torch.types import Device

from torch_tpu import _C
from torch_tpu._tpu._devices import device_count, index_of


def _generator(device: Device = None) -> torch.Generator:
    return _C.default_generator(index_of(device))


def manual_seed(seed: int) -> None:
    """Seeds the random number generator of the current device."""
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seeds the random number generator of every device. ``torch.manual_seed`` does this too."""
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
    """Returns the state of a device's generator: a CPU tensor of 16 bytes, the seed and offset."""
    return _generator(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    """Returns a list with the generator state of every device."""
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: torch.Tensor, device: Device = "tpu") -> None:
    """Restores a device's generator to a state that ``get_rng_state()`` returned."""
    _generator(device).set_state(new_state.cpu().contiguous())


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Restores every device's generator to the states that ``get_rng_state_all()`` returned."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
