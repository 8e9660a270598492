"""Capture and replay, as with CUDA's graphs."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import buckets, counted, hidden, new_programs, to
from tiny_models import tiny_decoder


def captured(function):
    graph = torch.tpu.TPUGraph()
    with torch.tpu.graph(graph):
        result = function()
    return graph, result


def test_capturing_runs_nothing_and_each_replay_runs_once():
    x = torch.zeros(3, device="tpu")
    graph = torch.accelerator.Graph()
    with torch.Stream() as stream, graph:
        assert stream.is_capturing() and torch.tpu.is_current_stream_capturing()
        x += 1
    assert not torch.tpu.is_current_stream_capturing() and x.tolist() == [0] * 3
    graph.replay()
    graph.replay()
    assert x.tolist() == [2] * 3


def test_a_replay_reads_the_inputs_however_they_have_been_written():
    x = torch.empty(2, 3, device="tpu")
    graph, y = captured(lambda: x.t() * 2)
    with pytest.raises(RuntimeError, match="not yet replayed"):
        y.cpu()
    writes = [
        lambda values: x.copy_(values),
        lambda values: x.view(6).copy_(values.flatten().to("tpu") + 0),
        lambda values: [x[row].copy_(values[row]) for row in range(2)],
        lambda values: x.view(torch.uint8).view(-1).copy_(values.view(torch.uint8).view(-1)),
    ]
    for write in writes:
        values = torch.randn(2, 3)
        write(values)
        graph.replay()
        assert y.cpu().equal(values.t() * 2)


def test_tensors_that_were_equal_at_the_capture_may_differ_at_a_replay():
    a = torch.ones(4).to("tpu")
    b, out = a.clone(), torch.empty_like(a)
    graph, difference = captured(lambda: (a - b, out.copy_(b))[0])
    b.fill_(5)
    graph.replay()
    assert difference.tolist() == [-4] * 4 and out.tolist() == [5] * 4


def test_a_replay_donates_no_buffer_that_another_tensor_shares():
    a, b = torch.ones(1 << 16, device="tpu"), torch.zeros(1 << 16, device="tpu")
    graph, _ = captured(lambda: (a.add_(1), b.add_(a)))
    shared = torch.ones(1 << 16).to("tpu")
    a.copy_(shared), b.copy_(shared)
    graph.replay()
    kept = a.clone()
    graph.replay()
    assert [x[0].item() for x in (shared, kept, a, b)] == [1, 2, 3, 6]


def test_what_the_capture_makes_is_made_anew_at_each_replay():
    x = torch.ones(2).to("tpu")

    def body():
        uploaded, zeros = torch.tensor([1.0, 2.0], device="tpu"), torch.zeros(2, device="tpu")
        uploaded += x
        zeros[0] += 3
        return uploaded + zeros

    graph, y = captured(body)
    for _ in range(2):
        graph.replay()
        assert y.tolist() == [5, 3]


def test_replays_draw_the_numbers_that_eager_code_would():
    own = torch.Generator("tpu")

    def draw():
        return torch.rand(3, device="tpu") + torch.randn(3, device="tpu", generator=own)

    torch.manual_seed(5), own.manual_seed(6)
    expected = [draw().tolist() for _ in range(3)]
    torch.manual_seed(5), own.manual_seed(6)
    graph, numbers = captured(draw)
    for eager in expected:
        graph.replay()
        assert numbers.tolist() == eager


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("depth", [2, 40])
@pytest.mark.usefixtures("exact_shapes")
def test_a_whole_training_step_replays(depth, recomputes):
    layers = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout()) for _ in range(depth))
    model = nn.ModuleList(layers).to("tpu")
    batches = torch.randn(5, 4, 8)

    def run(model, replays):
        torch.manual_seed(0)
        x = torch.empty(4, 8, device="tpu")
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, capturable=True)

        def step():
            optimizer.zero_grad()
            y = x
            with torch.autocast("tpu", cache_enabled=False):
                for layer in model:
                    y = y + (checkpoint(layer, y, use_reentrant=False) if recomputes else layer(y))
            loss = y.square().mean()
            loss.backward()
            optimizer.step()
            return loss

        x.copy_(batches[0])
        losses = [step().item()]
        graph, loss = captured(step) if replays else (None, None)
        for batch in batches[1:]:
            x.copy_(batch)
            torch.tpu.reset_metrics()
            losses.append((graph.replay(), loss.item())[1] if replays else step().item())
        assert new_programs() == 0
        return losses, to("cpu", model.state_dict())

    torch.testing.assert_close(run(copy.deepcopy(model), True), run(model, False))


@pytest.mark.usefixtures("exact_shapes")
def test_a_deep_decoder_replays_its_tokens_in_a_few_launches():
    from transformers import StaticCache

    model = tiny_decoder(num_hidden_layers=16, eos_token_id=None, pad_token_id=0)
    prompt = torch.randint(1, 64, (1, 4))
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, 4:].tolist()
    cache = StaticCache(model.to("tpu").config, max_cache_len=12)

    @torch.no_grad()
    def next_token(ids):
        return model(ids, cache=cache).logits[:, -1:].argmax(-1)

    token = next_token(prompt.to("tpu"))
    tokens = [token.item()]
    graph, _ = captured(lambda: token.copy_(next_token(token)))
    for _ in range(5):
        torch.tpu.reset_metrics()
        graph.replay()
        tokens.append(token.item())
    assert tokens == expected and counted("executions") <= 9 and new_programs() == 0


def test_the_host_checks_the_position_in_a_cache_however_long_it_grows():
    caches = [torch.zeros(100, device="tpu") for _ in range(3)]
    positions = [torch.zeros(1, dtype=torch.long).to("tpu") for _ in caches]

    def write():
        for cache, position in zip(caches, positions, strict=True):
            cache.index_fill_(0, position, 1)
            position.add_(1)

    graph, _ = captured(write)
    for _ in range(100):
        graph.replay()
    with pytest.raises(IndexError, match="100"):
        graph.replay()
    assert torch.stack(caches).sum().item() == 300


def test_a_compiled_function_can_be_captured():
    x = torch.ones(3).to("tpu")
    function = torch.compile(lambda x: x.mul_(2) + 1)
    function(x)
    graph, y = captured(lambda: function(x))
    graph.replay()
    graph.replay()
    assert (x.tolist(), y.tolist()) == ([8] * 3, [9] * 3)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x.sum().item(), "Reading a tensor"),
        (lambda x: x[x > 0], "Reading a tensor"),
        (lambda x: x.to("cpu", non_blocking=True), "Reading a tensor"),
        (lambda x: torch.tpu.synchronize(), "Waiting for the device"),
        (lambda x: x.copy_(torch.ones(3).pin_memory(), non_blocking=True), "pinned memory"),
        (lambda x: torch.ones(3, device="tpu:1"), "second device"),
        (lambda x: [(torch.manual_seed(seed), x.normal_()) for seed in (1, 2)], "Seeding"),
        (lambda x: torch.optim.Adam([x.requires_grad_()]).step(), "capturable=True"),
    ],
)
def test_what_a_replay_could_not_do_raises_and_changes_nothing(action, message):
    x = torch.ones(3).to("tpu")
    graph = torch.tpu.TPUGraph()
    with pytest.raises(RuntimeError, match=message), torch.tpu.graph(graph):
        action(x.add_(1))
    assert x.tolist() == [1] * 3
    with pytest.raises(RuntimeError, match="capture has failed"):
        graph.replay()


def test_a_read_whose_error_is_caught_still_spoils_the_capture():
    x = torch.ones(3).to("tpu")
    graph = torch.accelerator.Graph()
    with graph, pytest.raises(RuntimeError):
        x.add_(1).tolist()
    with pytest.raises(RuntimeError, match="capture has failed"):
        graph.replay()


def test_other_threads_go_on_during_a_capture():
    x, graph = torch.ones(3).to("tpu"), torch.tpu.TPUGraph()
    with ThreadPoolExecutor(1) as pool:
        with torch.tpu.graph(graph):
            y = x * 2
            assert pool.submit(lambda: (x + 4).tolist()).result() == [5] * 3
        assert pool.submit(lambda: (graph.replay(), y.tolist())[1]).result() == [2] * 3


@pytest.mark.parametrize("seed", range(4))
def test_random_replays_with_bad_indices_and_padded_inputs_match_the_cpu(seed):
    rng = random.Random(seed)
    dtype = rng.choice([torch.bfloat16, torch.float16])
    depth = rng.choice([1, 90])

    def body(table, ids, total):
        rows = F.embedding(ids, table)
        for _ in range(depth):
            rows = (rows.cumsum(0) + 1) % 3
        total.add_(rows.amax(0))

    state = [torch.randint(5, (6, 3)).to(dtype), torch.zeros(5).long(), torch.zeros(3, dtype=dtype)]
    on_device = to("tpu", state)
    graph, _ = captured(lambda: body(*on_device))
    for _ in range(8):
        ids = [rng.randrange(7) for _ in range(5)]
        state[1].copy_(torch.tensor(ids))
        with buckets("poisoned") if rng.random() < 0.5 else nullcontext():
            on_device[1].copy_(hidden(ids) if rng.random() < 0.5 else state[1])
            with pytest.raises(IndexError) if 6 in ids else nullcontext():
                graph.replay()
                torch.tpu.synchronize()
        if 6 not in ids:
            body(*state)
        assert on_device[2].cpu().equal(state[2])


def test_graphed_callables_train_within_eager_code():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    on_device = copy.deepcopy(model).to("tpu")
    sample = torch.ones(3, 4, device="tpu", requires_grad=True)

    def loss_of(y, target):
        return {"loss": F.mse_loss(y, target), "largest": y.argmax()}

    graphed = torch.tpu.make_graphed_callables(
        (on_device, loss_of), ((sample,), (sample, sample.detach()))
    )

    def train(module, loss_of, device):
        torch.manual_seed(0)
        optimizer, seen = torch.optim.SGD(module.parameters(), 0.1), []
        for step in range(4):
            x = torch.randn(3, 4).to(device).requires_grad_()
            outcome = loss_of(module(x * 2), x.detach().sin())
            outcome["loss"].backward()
            seen.append((outcome, x.grad))
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        return to("cpu", (seen, module.state_dict()))

    torch.testing.assert_close(train(*graphed, "tpu"), train(model, loss_of, "cpu"))
    assert sample.tolist() == [[1] * 4] * 3
    with pytest.raises(ValueError, match="was made for"):
        on_device(torch.ones(5, 4, device="tpu"))
    assert on_device.eval()(torch.ones(5, 4, device="tpu")).shape == (5, 4)
