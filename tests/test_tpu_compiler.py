"""A few programs through libtpu. `make test-tpu-compile` compiles all programs of the sweep."""

import pytest
import torch
import torch.nn.functional as F
import tpu_compiler
from torch import nn

from torch_tpu import _C

pytestmark = pytest.mark.needs_libtpu


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    torch.tpu.synchronize()
    _C.save_programs_in(str(folder))
    layer = nn.TransformerEncoderLayer(24, 2, 40, batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 24), nn.Conv1d(7, 7, 1), layer).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(24, (3, 7), device="tpu")
    F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
    optimizer.step()
    # A TPU lacks the usual form of the ops below, so they are lowered another way.
    unbatched = torch.ones(3, 6, 6, device="tpu", requires_grad=True)
    F.max_pool2d(unbatched, 2).sum().backward()
    F.max_pool2d(unbatched.double(), 2).sum().backward()
    (ids @ ids.t()).cpu()
    torch.fft.fft(ids.double()).cpu()
    volume = torch.ones(1, 1, 6, 6, 6, device="tpu")
    F.conv3d(volume, volume[..., :2, :2, :2], dilation=3).cpu()
    volume.bfloat16().logcumsumexp(2).cpu()
    _C.save_programs_in(None)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("chip", tpu_compiler.TOPOLOGIES)
def test_a_training_step_compiles(chip, programs):
    assert len(programs) >= 4
    assert tpu_compiler.compile_for(chip, programs) == [None] * len(programs)


def test_a_program_that_a_tpu_cannot_run_is_reported(tmp_path):
    (tmp_path / "dot.mlir").write_text("""
        func.func @main(%x: tensor<8x8xi64>) -> tensor<8x8xi64> {
          %y = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0]
              : (tensor<8x8xi64>, tensor<8x8xi64>) -> tensor<8x8xi64>
          return %y : tensor<8x8xi64>
        }
    """)
    (error,) = tpu_compiler.compile_for("v6e", [tmp_path / "dot.mlir"])
    assert "element types" in error


def test_thousands_of_arguments_go_in_a_tuple_and_are_still_donated(tmp_path):
    weights = [torch.ones(1).to("tpu") for _ in range(2100)]
    torch.tpu.synchronize()
    _C.forget_executables()
    _C.save_programs_in(str(tmp_path))
    weights[0].add_(torch.cat(weights).sum())
    torch.tpu.synchronize()
    _C.save_programs_in(None)
    (costs,) = tpu_compiler.analyze_for("v6e", list(tmp_path.iterdir()))
    assert costs["aliased bytes"] > 0
