"""A pytest plugin that restores three helpers, which PyTorch 2.6's tests import from torch."""

import torch_tpu  # noqa: F401

# isort: split
# PyTorch lists the devices to test when these modules are imported.
from torch.testing._internal import common_cuda, common_mkldnn, common_nn

common_cuda.tf32_is_not_fp32 = lambda: False
common_mkldnn.bf32_on_and_off = common_mkldnn.reduced_f32_on_and_off
common_nn.new_module_tests = common_nn.get_new_module_tests()
