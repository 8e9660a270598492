"""One model of each family, unmodified: pretrained ones forward, and random ones backward too."""

import copy

import pytest
import torch
import transformers
from diffusers import UNet2DModel

from support import to

SENTENCES = ["The quick brown fox jumps over the lazy dog.", "translate English to German: Hello."]


def assert_same_on_both(model, run, inputs):
    """Errors grow with depth, so they are measured against each tensor's largest element."""
    actual = to("cpu", run(copy.deepcopy(model).to("tpu"), **to("tpu", dict(inputs))))
    for got, wanted in zip(actual, to("cpu", run(model, **inputs)), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * max(wanted.abs().max(), 0.01))


def tokenized(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer(SENTENCES, padding=True, return_tensors="pt")


@torch.no_grad()
def outputs(model, **inputs):
    return [value for value in model(**inputs).values() if torch.is_tensor(value)]


def generated(model, **inputs):
    result = model.generate(
        **inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    return [result.sequences.float(), *result.logits]


def gradients(model, **inputs):
    loss = model(**inputs).loss
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


def test_encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert_same_on_both(transformers.AutoModel.from_pretrained(name), outputs, tokenized(name))


def test_encoder_decoder():
    name = "google-t5/t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    assert_same_on_both(model, generated, tokenized(name))


def test_vision_transformer(photograph):
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    assert_same_on_both(model, outputs, {"pixel_values": photograph})


def resnet_names_from_timm():
    names = {}
    for position, (old, new) in enumerate([("conv", "convolution"), ("bn", "normalization")]):
        names[rf"model\.{old}1\."] = f"model.embedder.embedder.{new}."
        for stage in range(4):
            source, target = rf"layer{stage + 1}\.(\d+)\.", rf"encoder.stages.{stage}.layers.\1."
            names[rf"{source}downsample\.{position}\."] = f"{target}shortcut.{new}."
            names |= {rf"{source}{old}{i + 1}\.": f"{target}layer.{i}.{new}." for i in range(3)}
    return names


def test_object_detector(photograph):
    # The checkpoint's own backbone needs timm and torchvision. This is the same network.
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model, loading = transformers.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50",
        config=transformers.DetrConfig(backbone_config=backbone, num_labels=91),
        key_mapping=resnet_names_from_timm(),
        output_loading_info=True,
    )
    assert not loading["missing_keys"]
    assert_same_on_both(model, outputs, {"pixel_values": photograph})


def test_speech_model():
    name = "openai/whisper-tiny"
    chirp = torch.linspace(0, 60, 16_000).square().sin().numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    inputs = extractor(chirp, sampling_rate=16_000, return_tensors="pt")
    on_device = extractor(chirp, sampling_rate=16_000, return_tensors="pt", device="tpu")
    torch.testing.assert_close(on_device.input_features, inputs.input_features, rtol=0, atol=1e-3)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    start = torch.tensor([[model.config.decoder_start_token_id]])
    assert_same_on_both(model, outputs, {**inputs, "decoder_input_ids": start})


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"head_dim": 8}),
        ("mixtral", {"experts_implementation": "eager", "output_router_logits": True}),
        ("mixtral", {"experts_implementation": "grouped_mm"}),
    ],
    ids=["qwen3", "mixtral", "mixtral with grouped_mm"],
)
def test_random_language_model(family, options):
    sizes = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **options)
    ids = torch.randint(128, (2, 10))
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert_same_on_both(model, gradients, {"input_ids": ids, "labels": ids})


def test_random_diffusion_unet():
    def denoise(model, images, times):
        noise = model(images, times).sample
        return noise, *torch.autograd.grad(noise.square().mean(), list(model.parameters()))

    model = UNet2DModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    inputs = {"images": torch.randn(2, 3, 16, 16), "times": torch.tensor([3, 70])}
    assert_same_on_both(model, denoise, inputs)
