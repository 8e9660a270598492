"""Ranks that are late, dead or out of step."""

import io
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import strategies
import torch
import torch.distributed as dist
from collectives import assert_equal, data, of_all, own, poll
from torch.distributed import get_rank
from torch.nn.parallel import DistributedDataParallel

from support import buckets

PATIENCE = 2
MOMENT = timedelta(milliseconds=100)
TRIAL_ROUNDS = 10**8
# A program that keeps one core busy for as many rounds as its argument says.
BUSY_LOOP = """
    func.func @main(%rounds: tensor<f64>) -> tensor<f64> {
      %zero = stablehlo.constant dense<0.0> : tensor<f64>
      %one = stablehlo.constant dense<1.0> : tensor<f64>
      %done = stablehlo.while(%count = %zero) : tensor<f64>
      cond {
        %goes_on = stablehlo.compare LT, %count, %rounds : (tensor<f64>, tensor<f64>) -> tensor<i1>
        stablehlo.return %goes_on : tensor<i1>
      } do {
        %next = stablehlo.add %count, %one : tensor<f64>
        stablehlo.return %next : tensor<f64>
      }
      return %done : tensor<f64>
    }
"""


def impatient_group():
    dist.barrier()
    return dist.new_group(timeout=timedelta(seconds=PATIENCE))


def check_an_absent_rank():
    calls = {
        "all_reduce": lambda group: dist.all_reduce(own(), group=group),
        "barrier": dist.barrier,
        "recv": lambda group: dist.recv(own(), 1, group),
    }
    for name, call in calls.items():
        group = impatient_group()
        if get_rank() == 0:
            start = time.monotonic()
            with pytest.raises(dist.DistBackendError, match=f"{name}.* did not come in time"):
                call(group)
                torch.tpu.synchronize()
            assert time.monotonic() - start < 30
    dist.all_reduce(x := own())
    assert_equal(x, sum(of_all()))


def check_a_late_sender():
    if get_rank() == 0:
        work = dist.irecv(x := own(), 1)
        dropped = dist.irecv(own(), tag=1)
        assert not work.is_completed() and not dropped.is_completed()
        # Dropping a receive cancels it, and does not wait for its timeout.
        del dropped
    dist.barrier()
    if get_rank() == 0:
        poll(work)
        assert_equal(x, data(1))
    elif get_rank() == 1:
        dist.send(own(), 0)


def check_a_new_timeout():
    group = dist.new_group()
    group.set_timeout(MOMENT)
    if get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match=r"did not come in time.* 100ms"):
            dist.all_reduce(own(), group=group)
            torch.tpu.synchronize()
    dist.barrier()


def check_a_monitored_barrier():
    group = dist.new_group()
    group.monitored_barrier(timedelta(minutes=3))
    if get_rank() == 0:
        with pytest.raises(
            dist.DistBackendError, match=r"ranks \[1, 2\] have died or did not come"
        ):
            group.monitored_barrier(MOMENT)
    dist.barrier()


def check_an_abort():
    group = dist.new_group()
    if get_rank() == 0:
        with ThreadPoolExecutor(2) as pool:
            waits = [
                pool.submit(work.wait)
                for work in (group.barrier(), group.recv_anysource([own()], 0))
            ]
            time.sleep(MOMENT.total_seconds())
            group.abort()
            for wait in (*(wait.result for wait in waits), lambda: dist.isend(own(), 1, group)):
                with pytest.raises(dist.DistBackendError, match="has been aborted"):
                    wait()
    dist.all_reduce(x := own())
    assert_equal(x, sum(of_all()))


def check_a_rank_that_saves_alone():
    model = DistributedDataParallel(strategies.language_model().tpu())
    optimizer = strategies.new_optimizer(model)
    for step in range(3):
        strategies.backward(model, *strategies.share(strategies.text_batch(step)))
        optimizer.step()
        if get_rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict()), io.BytesIO())
    weight = model.module[3].weight.detach()
    dist.broadcast(first := weight.clone(), 0)
    assert_equal(weight, first)


def check_shapes_in_detail():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    with pytest.raises(dist.DistBackendError, match=r"all_reduce on the shape \[3, 2\]"):
        dist.all_reduce(own(2, 3) if get_rank() == 0 else own(3, 2))


def check_a_dead_rank():
    dist.barrier()
    if get_rank() == 1:
        os._exit(0)
    with pytest.raises(dist.DistBackendError, match=r"all_gather.* has died"):
        dist.all_gather_single(own(2 * 3), own(3))


def check_a_device_that_does_not_come():
    """Rank 1 joins the rendezvous in time, but its device is busy for seconds with other work."""

    def start_counting(rounds):
        # The CPU plugin runs a program on the calling thread if it seems to be very little work.
        total = (count_to(torch.tensor(rounds, dtype=torch.float64).tpu()) * own(1 << 16)).sum()
        torch.tpu.current_stream().query()
        return total

    count_to = torch.tpu.stablehlo_op(BUSY_LOOP)
    group, large = impatient_group(), own(1 << 16)
    dist.all_reduce(large.clone())
    if get_rank() == 1:
        # The host waits for a program's first run, so that run is a short one.
        start_counting(1).cpu()
        # Processor time is a lower bound on the time that passes, whatever the machine's load.
        start = time.process_time()
        start_counting(TRIAL_ROUNDS).cpu()
        rounds_per_second = TRIAL_ROUNDS / (time.process_time() - start)
        busy = start_counting(int(3 * PATIENCE * rounds_per_second))
    dist.all_reduce(torch.zeros(1))
    work = dist.all_reduce(large, group=group, async_op=True)
    if get_rank() == 0:
        assert work.wait() and not work.is_completed()
        event = torch.tpu.Event()
        event.record()
        waits = large.cpu, event.synchronize, torch.tpu.synchronize, lambda: large.to("tpu:1")
        for wait in (*waits, lambda: large.sum().item(), work.is_completed):
            with pytest.raises(dist.DistBackendError, match=r"all_reduce.* has not finished"):
                wait()
    # Rank 1 waits on the host meanwhile, so that it cannot hold up the thread of rank 0.
    dist.all_reduce(torch.zeros(1))
    while not torch.tpu.current_stream().query():
        time.sleep(0.1)
    assert work.is_completed()
    assert_equal(large, sum(of_all(1 << 16)))
    assert get_rank() == 0 or busy.item() > 0


def check_ranks_with_other_histories():
    """Each rank holds its operand in a different way, and yet all ranks must run one program."""
    rank = get_rank()
    x = torch.arange(14.0).view([(14,), (2, 7), (7, 2), (14, 1)][rank]).tpu()
    if rank == 1:
        x = (x + 0).cpu().tpu() * 1
    for padded_rank in range(2, 4):
        dist.barrier()
        if rank == padded_rank:
            with buckets("poisoned"):
                x = x + 0
        dist.barrier()
    dist.all_reduce(x)
    assert_equal(x.flatten(), torch.arange(14.0) * 4)


def check_a_restart():
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        model = strategies.train_in_shards(range(2))
        if get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        strategies.backward(model, *strategies.share(strategies.text_batch(2)))
    strategies.check_resuming_from_a_checkpoint()
    Path(os.environ["CHECKPOINT"], "resumed").touch()
