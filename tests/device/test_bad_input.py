"""Bad input raises, and the device works afterwards."""

import pytest
import torch
import torch.nn.functional as F

from forking import fork_python
from support import counted, fallback


@pytest.fixture(autouse=True)
def earlier_work_survives():
    x = torch.ones(3, device="tpu") * 2
    yield
    assert (x + 1).tolist() == [3, 3, 3]


WRONG_CALLS = {
    "shapes that do not broadcast": lambda x: x + x.t(),
    "shapes that do not multiply": lambda x: x @ x,
    "dtypes that differ": lambda x: x @ x.t().double(),
    "a float into an integer": lambda x: x.long().add_(0.5),
    "a missing dimension": lambda x: x.sum(4),
    "softmax of integers": lambda x: x.long().softmax(0),
    "too few channels": lambda x: F.conv1d(x[None], x.new_ones(1, 5, 1)),
    "a wrong normalized shape": lambda x: F.layer_norm(x, (4,)),
    "float indices": lambda x: F.embedding(x, x),
    "a write to an expanded tensor": lambda x: x[:1].expand(2, 3).add_(1),
    "a value that overflows": lambda x: x.to(torch.int8).fill_(1000),
}


@pytest.mark.parametrize("call", WRONG_CALLS.values(), ids=WRONG_CALLS)
def test_a_wrong_call_raises_at_once_as_on_the_cpu(call):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        call(torch.ones(2, 3))
    with pytest.raises(expected.type):
        call(torch.ones(2, 3, device="tpu"))
    assert counted("cpu_fallbacks") == {}


def test_tensors_on_the_cpu_do_not_mix_in():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="tpu") + torch.ones(2)


def test_exhausted_memory():
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        torch.ones(1 << 42, device="tpu")


def test_tensors_that_fit_only_one_at_a_time():
    other = torch.ones(2 << 20, dtype=torch.uint8).to("tpu")
    size = torch.tpu.mem_get_info()[1] - other.nbytes // 2
    huge = torch.ones(size, dtype=torch.uint8, device="tpu")
    with pytest.raises(torch.OutOfMemoryError):
        torch.tpu.synchronize()
    with pytest.raises(torch.OutOfMemoryError):
        huge[:2].cpu()


def test_an_op_that_sparse_tensors_lack_everywhere_is_refused():
    with pytest.raises(NotImplementedError, match="cumsum with sparse tensors has no kernel"):
        torch.ones(2, 2, device="tpu").to_sparse().cumsum(0)


def test_a_fallback_is_counted_or_forbidden():
    x = torch.tensor([[2.0, 0], [0, 3]], device="tpu")
    with pytest.raises(NotImplementedError, match=r"linalg_eig.*TORCH_TPU_FALLBACK=error"):
        torch.linalg.eig(x)
    with fallback("allow"):
        values, _ = torch.linalg.eig(x)
    assert values.is_tpu and values.tolist() == [2, 3]
    assert counted("cpu_fallbacks") == {"aten::linalg_eig": 1}


def test_a_fallback_warns_once_by_default():
    fork_python("""
        import warnings, torch, torch_tpu
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                torch.linalg.eig(torch.eye(2, device="tpu"))
        assert len(caught) == 1 and "aten::linalg_eig" in str(caught[0].message)
    """)
