"""The functions of torch.tpu and torch.accelerator work as their CUDA counterparts do."""

import pytest
import torch

from forking import fork_python
from support import counted


def test_devices_are_counted_and_named():
    assert torch.accelerator.current_accelerator() == torch.device("tpu")
    assert torch.tpu.device_count() == torch.accelerator.device_count() == 2
    assert "CPU plugin" in torch.tpu.get_device_name()
    assert torch.tpu.get_device_properties(1).total_memory > 0


def test_the_current_device_gets_new_tensors():
    with torch.tpu.device(1):
        x = torch.ones(2, device="tpu")
        assert torch.accelerator.current_device_index() == 1
    assert (x + 1).device == torch.device("tpu:1")
    assert torch.ones(2).tpu().device == torch.device("tpu:0")


def test_tensors_move_between_devices_but_do_not_mix():
    x = torch.arange(6.0, device="tpu:0").view(2, 3).t()
    y = x[1:].to("tpu:1", torch.int32)
    assert y.tolist() == [[1, 4], [2, 5]]
    with pytest.raises(RuntimeError, match="same device"):
        x[1:] + y
    with pytest.raises(RuntimeError, match="no device tpu:5"):
        torch.ones(1, device="tpu:5")


def test_streams_keep_program_order():
    side = torch.tpu.Stream()
    x = torch.ones(2, device="tpu")
    side.wait_stream(torch.tpu.current_stream())
    with torch.tpu.stream(side):
        assert torch.tpu.current_stream() == side
        x.mul_(2).record_stream(side)
    assert torch.tpu.current_stream() == torch.tpu.default_stream()
    torch.tpu.current_stream().wait_event(side.record_event())
    assert counted("executions") == 0
    assert (x + 1).tolist() == [3, 3]


@pytest.mark.usefixtures("exact_shapes")
def test_timed_events_wait_for_the_work_between_them():
    start, end = torch.tpu.Event(enable_timing=True), torch.tpu.Event(enable_timing=True)
    start.record(torch.tpu.current_stream())
    x = torch.ones(8, device="tpu").exp()
    end.record()
    end.synchronize()
    assert isinstance(end, torch.tpu.Event) and end.query() and start.elapsed_time(end) > 0
    assert counted("executions") == 1 and x.is_tpu


def test_seeds_and_states_repeat_draws():
    torch.manual_seed(7)
    state = torch.tpu.get_rng_state()
    first, second = torch.randn(5, device="tpu"), torch.randn(5, device="tpu")
    assert torch.tpu.initial_seed() == 7 and not torch.equal(first, second)
    torch.tpu.set_rng_state(state)
    assert torch.equal(torch.randn(5, device="tpu"), first)
    with torch.random.fork_rng([0], device_type="tpu"):
        torch.randn(5, device="tpu")
    assert torch.equal(torch.randn(5, device="tpu"), second)


def test_a_generator_has_a_stream_of_its_own():
    generator = torch.Generator("tpu").manual_seed(3)
    before = torch.tpu.get_rng_state()
    drawn = torch.rand(4, device="tpu", generator=generator)
    assert torch.equal(torch.tpu.get_rng_state(), before)
    torch.tpu.manual_seed(3)
    assert torch.equal(torch.rand(4, device="tpu"), drawn)
    with pytest.raises(RuntimeError, match="device type"):
        torch.rand(4, device="tpu", generator=torch.Generator())


def test_pinned_memory_can_be_reused_after_a_copy():
    host = torch.ones(4).pin_memory()
    assert host.is_pinned() and host[1:].is_pinned() and not torch.ones(4).is_pinned()
    x = host.to("tpu", non_blocking=True)
    host.zero_()
    assert x.tolist() == [1] * 4


@pytest.mark.usefixtures("no_garbage")
def test_memory_statistics_follow_tensors():
    torch.tpu.empty_cache()
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    x = torch.ones(1 << 20, device="tpu")
    assert torch.tpu.memory_allocated() == torch.accelerator.memory_allocated() == before + x.nbytes
    del x
    assert torch.tpu.memory_allocated() == before
    assert torch.tpu.max_memory_allocated() == before + (4 << 20)
    free, total = torch.tpu.mem_get_info()
    assert 0 < free <= total


@pytest.mark.usefixtures("exact_shapes")
def test_metrics_count_transfers_and_reset():
    x = torch.ones(100).to("tpu")
    (x + x).cpu()
    assert (counted("bytes_to_device"), counted("bytes_to_host")) == (400, 400)
    assert counted("compilations") + counted("cache_hits") + counted("disk_cache_hits") == 1
    torch.tpu.reset_metrics()
    assert "compile_seconds" in torch.tpu.metrics() and not any(torch.tpu.metrics().values())


@pytest.mark.parametrize("rounds", [3, 1500])
@pytest.mark.usefixtures("exact_shapes")
def test_a_loop_that_is_timed_runs_although_it_discards_its_results(rounds):
    x = torch.ones(4, 4).to("tpu")
    for _ in range(rounds):
        (x @ x).relu()
    torch.tpu.synchronize()
    assert counted("executions") == rounds


def test_all_names_of_a_ranks_chip_are_one_device():
    code = """
        import torch, torch_tpu
        torch.tpu.manual_seed(5)
        state = torch.tpu.get_rng_state(1)
        weight = torch.ones(3, device="tpu:1", requires_grad=True)
        assert weight.device == torch.device("tpu:1") and torch.tpu.current_device() == 1
        (weight * torch.ones(3).to("tpu:0") + torch.ones(3, device="tpu")).sum().backward()
        assert weight.grad.tolist() == [1, 1, 1]

        torch.tpu.reset_metrics()
        doubled = weight * 2
        torch.tpu.synchronize(0)
        assert torch.tpu.metrics()["executions"] == 1
        assert torch.tpu.memory_allocated(0) == torch.tpu.memory_allocated(1) > 0

        drawn = torch.rand(2, device="tpu:1")
        assert not drawn.equal(torch.rand(2, device="tpu:0"))
        torch.tpu.set_rng_state(state, 0)
        assert drawn.equal(torch.rand(2, device="tpu"))
    """
    fork_python(code, LOCAL_WORLD_SIZE=2)
