"""Autocast, gradient scaling, and the precision of float32 products."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn


@pytest.mark.parametrize("prepare", [lambda f: f, torch.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
def test_autocast_follows_the_rules_of_cuda(dtype, prepare):
    layer, x, low = nn.Linear(4, 4).tpu(), torch.randn(2, 4).tpu(), dtype or torch.bfloat16

    def forward(x):
        y = layer(x)
        return y, y.relu(), y.softmax(0), y.exp(), torch.addcmul(y, y, x), y.norm()

    with torch.autocast("tpu", dtype=dtype):
        results = prepare(forward)(x)
    assert [result.dtype for result in results] == [low] * 2 + [torch.float32] * 4
    assert torch.equal(results[0], F.linear(x.to(low), layer.weight.to(low), layer.bias.to(low)))
    results[0].sum().backward()
    assert layer.bias.grad.dtype == torch.float32 and layer.bias.grad.tolist() == [2] * 4


def test_autocast_defaults_to_bfloat16_on_a_new_thread():
    x = torch.ones(2, 2).tpu()
    with ThreadPoolExecutor() as pool:
        product = pool.submit(lambda: torch.autocast("tpu")(torch.mm)(x, x))
    assert product.result().dtype == torch.bfloat16


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_scaler_skips_the_step_that_overflows(fused):
    layer, x = nn.Linear(1, 1, bias=False).tpu(), torch.ones(1, 1).tpu()
    start = layer.weight.item()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5, fused=fused)
    scaler, history = torch.amp.GradScaler("tpu", init_scale=2.0**16), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("tpu", dtype=torch.float16):
            loss = layer(x).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        history += [start - layer.weight.item(), scaler.get_scale()]
    assert history == pytest.approx([0, 2**15, 0.5, 2**15])


@pytest.mark.parametrize(
    ("level", "passes"), [("highest", "HIGHEST"), ("high", "HIGH"), ("medium", "DEFAULT")]
)
def test_products_follow_the_matmul_precision(level, passes):
    torch.set_float32_matmul_precision(level)
    try:
        text = torch.tpu.export_stablehlo(torch.mm, (torch.ones(2, 2), torch.ones(2, 2)))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert f"<precision {passes}>" in text
