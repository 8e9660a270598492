"""Tensors that leave the device's own API: to another process, through DLPack, or as a storage."""

import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from forking import fork_server
from support import on_both_devices
from tiny_models import tiny_decoder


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


def answer_with_products(weight, requests, answers):
    for x in iter(requests.get, None):
        answers.put(x @ weight)


def test_another_process_gets_arguments_and_exchanges_tensors():
    context, weight = fork_server(), values().T.bfloat16()
    requests, answers = context.Queue(), context.Queue()
    arguments = weight.tpu(), requests, answers
    worker = context.Process(target=answer_with_products, args=arguments, daemon=True)
    worker.start()
    requests.put(values().tpu().bfloat16()[1:])
    answer = answers.get(timeout=90)
    requests.put(None)
    worker.join()
    assert answer.is_tpu and worker.exitcode == 0
    torch.testing.assert_close(answer.cpu(), values().bfloat16()[1:] @ weight)


def test_a_worker_of_a_loader_reads_a_dataset_on_the_device():
    data = TensorDataset(values().tpu())
    loader = DataLoader(data, 2, num_workers=1, multiprocessing_context=fork_server())
    batches = [batch for (batch,) in loader]
    assert batches[0].is_tpu and torch.cat(batches).tolist() == values().tolist()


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


def test_an_offloaded_cache_waits_on_the_host():
    def generate(model, device):
        kind = "offloaded" if device == "tpu" else "dynamic"
        options = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 2}
        out = model.generate(
            torch.tensor([[3, 4, 5]]).to(device), cache_implementation=kind, **options
        )
        # The last layer has fetched the first one's keys for the next token.
        assert [layer.keys.device.type for layer in out.past_key_values.layers] == [device, "cpu"]
        return out.logits

    torch.testing.assert_close(*on_both_devices(generate, tiny_decoder(num_hidden_layers=2)))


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
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True), 1
    ).tpu()
    x, is_padding = torch.randn(2, 3, 8).tpu(), (torch.arange(6).view(2, 3) > 4).tpu()
    with torch.no_grad(), torch.autocast("tpu"):
        assert attention(x, x, x)[0].dtype == torch.bfloat16
        # An encoder that is training never takes the fast path.
        outputs = [
            encoder.train(flag)(x, src_key_padding_mask=is_padding) for flag in (False, True)
        ]
        assert torch.equal(*outputs)
    scripted = torch.jit.script(attention)
    torch.testing.assert_close(scripted(x, x, x), attention(x, x, x))


@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_layers_with_a_fast_path_compile_whole(device):
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True).to(device)
    x = torch.randn(2, 3, 8, device=device)
    torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), layer(x))
