"""Tensors that leave the device's own API: to another process, through DLPack, or as a storage."""

import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn


def values():
    return torch.arange(12.0).view(3, 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_queue_delivers_the_values_at_the_time_of_sending(dtype):
    tensor = values().to("tpu", dtype)
    channel = torch.multiprocessing.get_context("spawn").SimpleQueue()
    channel.put(tensor[1:, ::2])
    tensor.zero_()
    received = channel.get()
    assert received.device == tensor.device
    assert received.tolist() == values()[1:, ::2].tolist()


def test_sharing_a_model_warns_that_others_get_a_copy():
    model = nn.Linear(2, 2).tpu()
    with pytest.warns(UserWarning, match="gets a copy"):
        model.share_memory()
    received = pickle.loads(ForkingPickler.dumps(model))
    assert isinstance(received.weight, nn.Parameter)
    assert received.weight.equal(model.weight)


@pytest.mark.parametrize("index", [..., 0, 2, (slice(1, None), slice(1, 3))])
def test_dlpack_shares_the_memory_and_keeps_it_alive(index):
    source = values().tpu()
    twin = torch.from_dlpack(source[index])
    source.mul_(2)
    twin.add_(1)
    assert source[index].equal(twin)
    del source
    torch.zeros(3, 4, device="tpu").cpu()
    torch.testing.assert_close(twin.cpu(), values()[index] * 2 + 1)


def test_numpy_gets_a_copy_only_if_it_asks_for_the_cpu():
    tensor = values().tpu()
    assert np.from_dlpack(tensor, device="cpu", copy=True).tolist() == values().tolist()
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(tensor)


def test_a_slice_of_a_storage_is_part_of_it():
    tensor = torch.arange(6, dtype=torch.uint8).tpu()
    part = tensor.untyped_storage()[2:5]
    assert part.tolist() == [2, 3, 4]
    part.fill_(9)
    assert tensor.tolist() == [0, 1, 9, 9, 9, 5]


def test_deterministic_mode_marks_new_memory():
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(3, device="tpu").isnan().all()
        assert torch.empty(1, dtype=torch.int8, device="tpu").item() == 127
        assert torch.ones(2, device="tpu").resize_(3).isnan().tolist() == [False, False, True]
    finally:
        torch.use_deterministic_algorithms(False)


def test_fused_fast_paths_respect_autocast():
    attention = nn.MultiheadAttention(8, 2, batch_first=True).tpu().eval()
    x = torch.randn(2, 3, 8).tpu()
    with torch.no_grad(), torch.autocast("tpu"):
        assert attention(x, x, x)[0].dtype == torch.bfloat16
    scripted = torch.jit.script(attention)
    torch.testing.assert_close(scripted(x, x, x), attention(x, x, x))
