"""The state in which every test starts, and the checks with which every test ends."""

import random
from contextlib import contextmanager

import numpy as np
import strict_plugin
import torch

from support import buckets, split_small_arrays


@contextmanager
def fresh_device(bucket_mode, is_strict):
    torch.manual_seed(0)
    # Some of PyTorch's samples draw from the generators of Python and NumPy.
    random.seed(0)
    np.random.seed(0)
    torch.tpu.reset_metrics()
    with buckets(bucket_mode):
        yield
    # An error that the device has yet to report belongs to this test, not to the next.
    torch.tpu.synchronize()
    # The device recovers from a broken padding rule, so only this counter shows one.
    assert torch.tpu.metrics()["padding_failures"] == 0
    if is_strict:
        assert strict_plugin.numbers().violations == 0


def call_on_a_fresh_device(test, arguments, options, splits_small):
    if splits_small:
        split_small_arrays()
    with fresh_device(*options):
        test(**arguments)
