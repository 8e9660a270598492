"""The chips that a plan can be made for."""

from typing import NamedTuple


class Chip(NamedTuple):
    topology: str
    # The peak rates of one device. The FLOP rate is for bfloat16.
    flops_per_second: float
    bytes_per_second: float


# The rates are from libtpu's cost model.
TPUS = {
    "v5e": Chip("v5e:1x1", 197e12, 738e9),
    "v5p": Chip("v5p:1x1x1", 394e12, 2350e9),
    "v6e": Chip("v6e:1x1", 918e12, 1638e9),
    "tpu7x": Chip("tpu7x:1x1x1", 996e12, 3686e9),
}
# An H100 SXM is a GPU, which a job cannot run on. It lets a real compiler be tried without libtpu.
H100 = Chip("h100", 989e12, 3352e9)
CHIPS = TPUS | {"h100": H100}
