"""Other projects' test suites: how each is told its device, and which of its tests are run.

A subset follows from the tests' names alone, so that no result can influence it.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

HERE = Path(__file__).parent


def digest(name):
    return int.from_bytes(hashlib.sha256(name.encode()).digest())


def one_in(shares):
    """Returns a rule that keeps one name in n, where the first matching pattern gives n."""

    def is_kept(name):
        matches = (share for pattern, share in shares.items() if fnmatchcase(name, pattern))
        share = next(matches, None)
        return share is not None and digest(name) % share == 0

    return lambda tests: {test.name for test in tests if is_kept(test.name)}


def one_of_each_generic_function(tests):
    """PyTorch repeats a function for each dtype and option, and this rule keeps one of them."""
    instances = defaultdict(list)
    for test in tests:
        if "DEVICE::" in test.name:
            instances[test.function].append(test.name)
    return {min(names, key=digest) for names in instances.values()}


@dataclass(frozen=True)
class Suite:
    paths: list[str]
    choose: Callable
    # In a value, "{device}" stands for "cpu" or "tpu".
    variables: dict[str, str] = field(default_factory=dict)
    options: list[str] = field(default_factory=list)
    # The share of the tests that pass on the CPU that must also pass on the device.
    required: float = 0.99


SUITES = {
    "diffusers": Suite(
        ["tests/models", "tests/schedulers"],
        one_in({"*::test_output": 1, "*": 12}),
        {"DIFFUSERS_TEST_DEVICE": "{device}", "DIFFUSERS_TEST_BACKEND": "torch_tpu"},
        # This file loads a data set.
        ["--ignore", "tests/models/autoencoders/test_models_autoencoder_oobleck.py"],
    ),
    "timm": Suite(
        [f"tests/test_{name}.py" for name in ("models", "layers", "layers_pool", "optim")],
        one_in(
            {
                "*::test_model_forward[[]1-test_*": 1,
                "*::test_model_backward[[]2-test_*": 1,
                "*::test_model_forward[[]*": 80,
                "*::test_model_backward[[]*": 80,
                "*/test_layers*": 1,
                "*/test_optim.py*": 4,
            }
        ),
        # With GITHUB_ACTIONS, timm leaves out the models that are too large for a small machine.
        {"TORCH_DEVICE": "{device}", "TORCH_BACKEND": "torch_tpu", "GITHUB_ACTIONS": "1"},
    ),
    "stable-baselines3": Suite(
        [
            f"tests/test_{name}.py"
            for name in (
                *("identity", "save_load", "run", "predict", "cnn", "dict_env", "her", "sde"),
                *("deterministic", "train_eval_mode", "custom_policy", "spaces", "gae"),
            )
        ],
        one_in({"*": 1}),
        # These tests run a few programs many times, so XLA's optimizations pay.
        {"XLA_FLAGS": ""},
        # The suite's own configuration ignores this warning, which any device but the CPU gets.
        ["-p", "stable_baselines3_device", "-W", "ignore:You are trying to run"],
    ),
    "nanogpt": Suite(
        [str(HERE / "nanogpt_scripts.py")],
        one_in({"*": 1}),
        options=["--noconftest", "--rootdir", str(HERE)],
    ),
    "pytorch": Suite(
        [
            *(
                f"test_{name}.py"
                for name in (
                    *("torch", "nn", "indexing", "view_ops", "shape_ops", "reductions"),
                    *("sort_and_select", "scatter_gather_ops", "tensor_creation_ops"),
                    *("type_promotion", "autograd"),
                )
            ),
            *(f"nn/test_{name}.py" for name in ("convolution", "dropout", "embedding", "pooling")),
        ],
        one_of_each_generic_function,
        {"PYTORCH_TESTING_DEVICE_ONLY_FOR": "{device}"},
        ["--noconftest", "-p", "pytorch_helpers"],
        required=0,
    ),
}
