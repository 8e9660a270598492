"""The chips that a plan can be made for."""

from typing import NamedTuple

# The latency from one chip to the next. It is an assumption, and the same for every kind of chip.
HOP_SECONDS = 1e-6


class Links(NamedTuple):
    """The links between chips, with the rates that the book "How to Scale Your Model" gives."""

    # What one device can send over one link, in one direction.
    bytes_per_second: float
    axes: int
    # The fewest devices with which every axis closes into a ring, or None for a switched network.
    torus_devices: int | None


class Chip(NamedTuple):
    # The compiler's name for one host, by its number of devices.
    hosts: dict[int, str]
    # The peak rates of one device. The FLOP rate is for bfloat16.
    flops_per_second: float
    bytes_per_second: float
    links: Links

    @property
    def topology(self) -> str:
        return self.hosts[1]


# The rates of arithmetic and memory are from libtpu's cost model.
TPUS = {
    "v5e": Chip({1: "v5e:1x1", 4: "v5e:2x2", 8: "v5e:2x4"}, 197e12, 738e9, Links(45e9, 2, 256)),
    "v5p": Chip({1: "v5p:1x1x1", 4: "v5p:2x2x1"}, 394e12, 2350e9, Links(90e9, 3, 64)),
    "v6e": Chip({1: "v6e:1x1", 4: "v6e:2x2", 8: "v6e:2x4"}, 918e12, 1638e9, Links(90e9, 2, 256)),
    # One of these chips is two devices, which share its links.
    "tpu7x": Chip(
        {1: "tpu7x:1x1x1", 2: "tpu7x:1x1x1", 8: "tpu7x:2x2x1"}, 996e12, 3686e9, Links(45e9, 3, 128)
    ),
}
# An H100 SXM is a GPU, which a job cannot run on. It lets a real compiler be tried without libtpu.
H100 = Chip(
    {1: "h100", 2: "h100:1x1x2", 4: "h100:1x1x4", 8: "h100:1x1x8"},
    989e12,
    3352e9,
    Links(400e9, 1, None),
)
CHIPS = TPUS | {"h100": H100}


def topology_for(chip: str, devices: int) -> str:
    hosts = CHIPS[chip].hosts
    if devices not in hosts:
        *others, last = hosts
        raise ValueError(
            f"the mesh has {devices} devices, but a {chip} host has "
            f"{', '.join(map(str, others))} or {last}. Plan for a mesh such as data={last}"
        )
    return hosts[devices]
