"""Loading, saving and running models through the libraries that people use."""

import copy

import pytest
import safetensors
import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, pipeline

from support import hidden, on_both_devices, train_with_sgd
from tiny_models import tiny_decoder

IDS = torch.arange(12).view(2, 6)


def small_llama():
    return tiny_decoder(tie_word_embeddings=True)


def test_a_pipeline_picks_the_device_by_itself():
    name, text = "sentence-transformers/all-MiniLM-L6-v2", "Chips that multiply matrices"
    extract = pipeline("feature-extraction", name)
    assert extract.device.type == "tpu"
    expected = pipeline("feature-extraction", name, device="cpu")(text, return_tensors=True)
    torch.testing.assert_close(extract(text, return_tensors=True), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("device_map", ["tpu", "auto"])
def test_device_map_and_save_pretrained(tmp_path, device_map):
    (original := small_llama()).save_pretrained(tmp_path / "cpu")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "cpu", device_map=device_map)
    assert all(weight.is_tpu for weight in model.parameters())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model(IDS.tpu()).logits.cpu(), original(IDS).logits)
    model.save_pretrained(tmp_path / "tpu")
    saved, expected = (load_file(tmp_path / side / "model.safetensors") for side in ("tpu", "cpu"))
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)


def test_safetensors_saves_from_the_device_and_loads_to_it(tmp_path):
    save_file({"x": torch.arange(3, device="tpu")}, tmp_path / "file")
    loaded = load_file(tmp_path / "file", device="tpu:1")["x"]
    assert loaded.device == torch.device("tpu:1") and loaded.tolist() == [0, 1, 2]


def test_safetensors_opens_a_file_and_its_slices_on_the_device(tmp_path):
    save_file({"x": IDS}, tmp_path / "file")
    with safetensors.safe_open(tmp_path / "file", "pt", "tpu") as file:
        assert isinstance(file, safetensors.safe_open)
        whole, rows = file.get_tensor("x"), file.get_slice("x")
        assert rows.get_shape() == [2, 6]
        torch.testing.assert_close((whole, rows[1:, :2]), (IDS.tpu(), IDS[1:, :2].tpu()))
    with safetensors.safe_open(tmp_path / "file", framework="pt") as file:
        assert isinstance(file, safetensors.safe_open) and file.get_slice("x")[1:].is_cpu


def test_peft_trains_saves_and_merges_a_lora(tmp_path):
    base = small_llama()
    start = get_peft_model(copy.deepcopy(base), LoraConfig(r=2, target_modules="all-linear"))

    def train_and_save(model, device):
        ids = IDS.to(device)
        train_with_sgd(model, lambda: model(ids, labels=ids).loss, steps=2, lr=1.0)
        model.save_pretrained(tmp_path / device)
        return model(ids).logits

    _, expected = on_both_devices(train_and_save, start)
    merged = PeftModel.from_pretrained(base.to("tpu"), tmp_path / "tpu").merge_and_unload()
    torch.testing.assert_close(merged(IDS.tpu()).logits.cpu(), expected)
    assert not expected.allclose(start(IDS).logits)


def test_a_diffusers_pipeline():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    model = UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, layers_per_block=1, **blocks)
    draw = DDIMPipeline(model, DDIMScheduler())

    def images(device, generator):
        generator = torch.Generator(generator).manual_seed(0)
        return draw.to(device)(generator=generator, num_inference_steps=3, output_type="np").images

    torch.testing.assert_close(images("tpu", "cpu"), images("cpu", "cpu"), rtol=0, atol=1e-4)
    assert (images("tpu", "tpu") == images("tpu", "tpu")).all()


def test_a_pending_error_leaves_every_shard_of_a_saved_model(tmp_path):
    model = small_llama().to("tpu").requires_grad_(False)
    model.save_pretrained(tmp_path, max_shard_size=1024)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for weight in model.parameters():
        weight += 1
    model.model.norm.weight += model.model.norm.weight[hidden([model.config.hidden_size])]
    with pytest.raises(IndexError):
        model.save_pretrained(tmp_path, max_shard_size=1024)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
