"""Asking for a mesh, and what "tpu" then looks like to a script."""

import os

import pytest
import strict_plugin
import torch
import torch.distributed as dist

from forking import fork, fork_ranks
from support import mesh_variables, suite_variables

MIB = 1 << 20


def large_tensor():
    return torch.arange(240.0 * 240).view(240, 240).to("tpu")


def on_chips(count, function, *arguments, **variables):
    variables |= suite_variables()
    return fork(function, *arguments, TORCH_TPU_CPU_DEVICES=count, **variables).value


def refuse_bad_variables_and_then_start():
    refusals = {
        "must be all, off or a shape": [
            "8",
            "data",
            "data=",
            "data=0",
            "data=-4",
            "2x2",
            "a=2;b=2",
        ],
        "two axes called data": ["data=2,data=2"],
        "needs 8 chips, but this process has 4": ["data=8", "data=2,model=4"],
        "needs 2 chips, but this process has 4": ["data=2"],
    }
    for message, texts in refusals.items():
        for text in texts:
            os.environ["TORCH_TPU_MESH"] = text
            with pytest.raises(ValueError, match=message):
                torch.ones(1, device="tpu")
    os.environ["TORCH_TPU_MESH"] = " rows = 2, columns = 2 "
    return torch.tpu.sharding(large_tensor())


def test_a_bad_variable_is_refused_and_can_be_corrected():
    assert on_chips(4, refuse_bad_variables_and_then_start) == ("rows", "columns")


def set_the_mesh_in_a_notebook():
    assert torch.tpu.device_count() == 4
    for bad in ({"data": 0}, {"data": 2.0}, {"two words": 4}, {"data": "2,model=2"}, "some"):
        with pytest.raises((ValueError, TypeError), match="mesh"):
            torch.tpu.set_mesh(bad)
    for bad in (4, 0, None, (2, 2)):
        with pytest.raises(TypeError, match="sizes by name"):
            torch.tpu.set_mesh(bad)
    with pytest.raises(TypeError, match="not as both"):
        torch.tpu.set_mesh("all", data=4)

    torch.tpu.set_mesh()
    assert torch.tpu.device_count() == 1 and not torch.tpu.is_initialized()
    torch.tpu.set_mesh(data=2, model=2)
    assert torch.tpu.sharding(large_tensor()) == ("data", "model")
    # A notebook's cell may run a second time.
    torch.tpu.set_mesh({"data": 2, "model": 2})
    for other in ("all", "off"):
        with pytest.raises(RuntimeError, match="cannot change once"):
            torch.tpu.set_mesh(other)
    return torch.tpu.device_count()


def test_set_mesh_works_until_the_device_is_used():
    assert on_chips(4, set_the_mesh_in_a_notebook) == 1


def count_and_split_after(shape):
    if shape:
        torch.tpu.set_mesh(shape)
    tensor = large_tensor()
    assert (tensor + 1).cpu().equal(tensor.cpu() + 1)
    return torch.tpu.device_count(), torch.tpu.sharding(tensor)


def test_set_mesh_overrides_the_variable():
    assert on_chips(2, count_and_split_after, "off", TORCH_TPU_MESH="all") == (2, (None, None))


def test_a_mesh_of_one_chip_splits_nothing():
    assert on_chips(1, count_and_split_after, None, TORCH_TPU_MESH="all") == (1, (None, None))


def refuse_to_start():
    with pytest.raises(NotImplementedError, match="several processes or hosts"):
        torch.ones(1, device="tpu")


def refuse_to_join():
    with pytest.raises(NotImplementedError, match="several processes or hosts"):
        dist.init_process_group("tpu_dist")
        dist.all_reduce(torch.ones(1, device="tpu"))


@pytest.mark.parametrize("refuse", [refuse_to_start, refuse_to_join])
def test_a_mesh_is_refused_under_torchrun(refuse):
    fork_ranks(2, refuse, **mesh_variables("data=2"))


def train_in_a_group_of_one():
    dist.init_process_group("tpu_dist")
    model = torch.nn.Linear(256, 256).to("tpu")
    torch.nn.parallel.DistributedDataParallel(model)(torch.ones(4, 256).tpu()).sum().backward()
    gradient = model.weight.grad
    dist.all_reduce(gradient)
    found = gradient.cpu().unique().tolist(), torch.tpu.sharding(gradient)
    dist.destroy_process_group()
    return found


def test_a_process_group_of_one_rank_works():
    (rank,) = fork_ranks(1, train_in_a_group_of_one, **mesh_variables("data=2"))
    assert rank.value == ([4], ("data", None))


@pytest.mark.mesh("data=4", strict=True)
def test_the_mesh_is_one_device_with_the_memory_of_all_chips():
    strict_plugin.numbers().bytes_limit = 3 * MIB
    tensor = torch.ones(MIB).to("tpu")
    torch.tpu.synchronize()
    assert tensor.device == torch.device("tpu:0")
    assert torch.tpu.device_count() == torch.accelerator.device_count() == 1
    assert torch.tpu.memory_allocated() == torch.tpu.memory_reserved() == 4 * MIB
    assert torch.tpu.mem_get_info() == (8 * MIB, 12 * MIB)
    assert torch.tpu.get_device_properties().total_memory == 12 * MIB
    assert strict_plugin.numbers().fullest_bytes_in_use == MIB
    with pytest.raises((RuntimeError, ValueError), match="tpu:1"):
        torch.ones(1, device="tpu:1")


def out_of_memory_message():
    torch.tpu.init()
    strict_plugin.numbers().bytes_limit = MIB
    with pytest.raises(torch.OutOfMemoryError) as error:
        torch.ones(4 * MIB).to("tpu").sum().item()
    return str(error.value)


@pytest.mark.parametrize(
    ("chips", "shape", "is_advised"), [(4, "off", True), (1, "off", False), (4, "all", False)]
)
def test_running_out_of_memory_on_one_chip_of_several_names_the_variable(chips, shape, is_advised):
    variables = strict_plugin.VARIABLES | {"TORCH_TPU_MESH": shape}
    message = on_chips(chips, out_of_memory_message, **variables)
    assert ("TORCH_TPU_MESH=all" in message) == is_advised
