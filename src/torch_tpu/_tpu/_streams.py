"""Streams and events. A device has one queue, so streams are labels and cost nothing."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.types import Device
from typing_extensions import Self

from torch_tpu._tpu._devices import index_of


class Stream(torch.Stream):
    """A stream on a "tpu" device."""

    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> Self:
        arguments: dict[str, Any] = identity or {
            "device": torch.device("tpu", index_of(device)),
            "priority": priority,
        }
        return super().__new__(cls, **arguments)


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "tpu"


class Event(metaclass=_EventType):
    """A position in a device's work, with the methods of `torch.Event`.

    `record()` marks the position and returns at once. `query()` and `synchronize()` concern only
    the work before it. With `enable_timing=True`, `elapsed_time()` gives the milliseconds between
    two events.
    """

    def __new__(  # type: ignore[misc]
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> torch.Event:
        # PyTorch's methods turn down subclasses of its Event as arguments.
        return torch.Event(
            "tpu", enable_timing=enable_timing, blocking=blocking, interprocess=interprocess
        )


def _with_id(like: torch.Stream, stream_id: int) -> Stream:
    return Stream(stream_id=stream_id, device_index=like.device_index, device_type=like.device_type)


def current_stream(device: Device = None) -> Stream:
    """Returns this thread's stream on a device."""
    current = torch.accelerator.current_stream(index_of(device))
    return _with_id(current, current.stream_id)


def default_stream(device: Device = None) -> Stream:
    """Returns the stream that every thread starts with."""
    return _with_id(current_stream(device), 0)


def set_stream(stream: torch.Stream) -> None:
    """Makes a stream, and its device, the current one."""
    torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> AbstractContextManager[Any]:
    """Returns a context in which a stream is the current one. None changes nothing."""
    return nullcontext() if stream is None else stream
