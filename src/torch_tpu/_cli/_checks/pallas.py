"""Runs a Pallas kernel between PyTorch ops."""

import importlib.util
from typing import Any

import torch
from torch.testing import assert_close

from torch_tpu import _tpu
from torch_tpu._cli._checks import Skipped


def kernel() -> str:
    if importlib.util.find_spec("jax") is None:
        raise Skipped("JAX is not installed. The [pallas] extra has it")
    import jax
    from jax.experimental import pallas as pl

    from torch_tpu.pallas import jax_op

    is_interpreted = "CPU plugin" in _tpu.get_device_name()

    def multiply_add(x: Any, y: Any, result: Any) -> None:
        result[...] = x[...] * y[...] + x[...]

    block = pl.BlockSpec((128, 128), lambda row: (row, 0))
    call = pl.pallas_call(
        multiply_add,
        out_shape=jax.ShapeDtypeStruct((512, 128), "float32"),
        grid=(4,),
        in_specs=[block, block],
        out_specs=block,
        interpret=is_interpreted,
    )
    x, y = torch.randn(512, 128), torch.randn(512, 128)
    result = jax_op(call)(x.to("tpu") * 2, y.to("tpu")) + 1
    assert_close(result.cpu(), 2 * x * y + 2 * x + 1)
    return "in Pallas's interpreter" if is_interpreted else "compiled by Mosaic"
