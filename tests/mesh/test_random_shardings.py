"""XLA's partitioner, on random chains of ops and on the cases that it has got wrong."""

import pytest
import random_shardings
import torch
import torch.nn.functional as F

from support import assert_matches_cpu, with_gradients


@pytest.mark.mesh("data=2,model=4")
def test_random_chains_of_ops():
    random_shardings.check(0, 16)


@pytest.mark.mesh("data=10", small=True)
def test_ops_that_xla_cannot_partition_by_itself():
    x = torch.arange(1.0, 26).view(5, 5)
    assert_matches_cpu(torch.unique_consecutive, x)
    assert_matches_cpu(lambda x: torch.fft.irfft2(x.view(5, 1, 5).repeat(2, 6, 1)), x)
    assert_matches_cpu(lambda x: torch.hash_tensor(x).view(torch.int64), x)
    grouped = with_gradients(lambda images, weight: F.conv2d(images, weight, groups=4))
    assert_matches_cpu(grouped, torch.randn(4, 4, 6, 6), torch.randn(8, 1, 3, 3))
