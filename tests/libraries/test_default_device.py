"""Which device the libraries pick, beside a mock of a GPU, and the switch for the adapters."""

import sys

import lightning
import pytest
import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from transformers import FeatureExtractionPipeline, GPT2Config, GPT2Model, TrainingArguments
from transformers.pipelines import base

import _torch_tpu_probe
from support import run_python
from torch_tpu import _integrations


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.delenv("TORCH_TPU_PLUGIN", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    # transformers remembers its first answer.
    monkeypatch.setattr(base, "is_torch_cuda_available", lambda: True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def pipeline_device(model_device="cpu", **options):
    model = GPT2Model(GPT2Config(vocab_size=4, n_embd=4, n_layer=1, n_head=1)).to(model_device)
    model.to = lambda device: model  # The mock has no memory to move it to.
    return FeatureExtractionPipeline(model, **options).device.type


def lightning_device(**options):
    return lightning.Trainer(logger=False, **options).strategy.root_device.type


def picked_devices(folder):
    return {
        "pipeline": pipeline_device(),
        "pipeline(device=0)": pipeline_device(device=0),
        "Lightning": lightning_device(),
        "Accelerate": PartialState().device.type,
        "Trainer": TrainingArguments(folder).device.type,
    }


def test_a_gpu_comes_before_the_cpu_plugin(gpu, tmp_path):
    picked = picked_devices(tmp_path)
    assert picked == dict.fromkeys(picked, "cuda")


@pytest.mark.parametrize("reason", ["a chosen plugin", "a chip"])
def test_the_device_comes_before_a_gpu_with(reason, gpu, tmp_path, monkeypatch):
    torch.tpu.init()
    if reason == "a chip":
        monkeypatch.setattr(_torch_tpu_probe, "count_tpu_devices", lambda: 1)
    else:
        monkeypatch.setenv("TORCH_TPU_PLUGIN", "cpu")
    picked = picked_devices(tmp_path)
    assert picked == dict.fromkeys(picked, "tpu")


def test_naming_the_device_gets_it_beside_a_gpu(gpu, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "tpu")
    assert pipeline_device(device="tpu") == pipeline_device(model_device="tpu") == "tpu"
    assert lightning_device(accelerator="tpu") == PartialState().device.type == "tpu"


def test_the_switch_leaves_libraries_as_they_are():
    code = """
        import safetensors, torch_tpu, safetensors.torch
        print(safetensors.safe_open.__module__, safetensors.torch.safe_open.__module__)
    """
    assert "torch_tpu" not in run_python(code, TORCH_TPU_ADAPTERS=" Off ").stdout


def test_the_switch_lists_its_words(monkeypatch):
    monkeypatch.setenv("TORCH_TPU_ADAPTERS", "none")
    finders = list(sys.meta_path)
    with pytest.raises(ValueError, match=r"TORCH_TPU_ADAPTERS must be one of on, off, .*'none'"):
        _integrations.install()
    assert sys.meta_path == finders
