"""Products and padding in dtypes of fewer than 32 bits."""

import pytest
import torch

from support import assert_matches_cpu


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8], ids=str)
def test_a_product_of_operands_that_were_computed_from_transposes(dtype):
    multiply = torch._int_mm if dtype == torch.int8 else torch.matmul

    def product(a, b):
        return multiply(a.t().contiguous().relu(), b)

    assert_matches_cpu(product, *torch.randint(-2, 3, (2, 128, 64)).to(dtype))
