"""Accelerate, Trainer and Lightning, on one rank and on two."""

import pytest
import torch
import trainings
from transformers import Trainer, TrainingArguments

from forking import fork_ranks, run_script
from support import run_python
from tiny_models import tiny_decoder

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

BFLOAT16 = {"rtol": 0, "atol": 0.01}


def test_accelerate():
    trainings.assert_trained(trainings.with_accelerate())


def test_accelerate_in_bfloat16():
    trainings.assert_trained(trainings.with_accelerate(mixed_precision="bf16"), **BFLOAT16)


@pytest.mark.parametrize("accelerator", ["auto", "tpu"])
def test_lightning(accelerator):
    trainings.assert_trained(trainings.with_lightning(accelerator=accelerator))


def test_lightning_in_mixed_precision():
    model = trainings.with_lightning(dtype=torch.bfloat16, precision="bf16-mixed")
    trainings.assert_trained(model, **BFLOAT16)


def test_fabric_in_mixed_precision():
    model = trainings.with_fabric(dtype=torch.bfloat16, precision="bf16-mixed")
    trainings.assert_trained(model, **BFLOAT16)


def test_lightning_keeps_its_cpu_and_asks_for_torchrun():
    import pytorch_lightning

    assert (
        pytorch_lightning.Trainer(accelerator="cpu", logger=False).strategy.root_device.type
        == "cpu"
    )
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        pytorch_lightning.Trainer(devices=2)


def test_ranks_train_together():
    libraries = "with_accelerate", "with_trainer", "with_lightning", "with_fabric"
    fork_ranks(2, run_script, trainings.__file__, *libraries)


@pytest.mark.parametrize("library", ["with_trainer", "with_lightning"])
def test_a_library_starts_the_ranks_group_itself(library):
    fork_ranks(2, run_script, trainings.__file__, library)


@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_with_its_defaults_resumes_to_the_same_weights(tmp_path, bf16):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 8))]

    def train(resume):
        torch.manual_seed(0)
        model = tiny_decoder("gpt2")
        start = model.lm_head.weight.detach().clone()
        arguments = TrainingArguments(tmp_path, max_steps=4, save_steps=2, bf16=bf16)
        Trainer(model, arguments, train_dataset=rows).train(resume)
        assert model.device.type == "tpu" and not model.lm_head.weight.cpu().equal(start)
        return model.state_dict()

    # The model has dropout, so the checkpoint must restore the device's generator too.
    torch.testing.assert_close(
        train(None), train(str(tmp_path / "checkpoint-2")), rtol=0, atol=1e-6
    )


def test_a_library_that_has_changed_still_imports_and_none_is_imported_unasked(tmp_path):
    (tmp_path / "accelerate").mkdir()
    for name in ("__init__.py", "state.py"):
        (tmp_path / "accelerate" / name).touch()
    code = """
        import sys, pytest, torch_tpu
        assert not {"accelerate", "transformers", "lightning", "safetensors"} & set(sys.modules)
        with pytest.warns(UserWarning, match="cannot adapt accelerate.state"):
            import accelerate.state
    """
    run_python(code, PYTHONPATH=tmp_path)
