"""One small model of each family, with random weights and unmodified code."""

import pytest
import torch
import transformers
from diffusers import UNet2DModel

from support import on_both_devices, to
from tiny_models import tiny_decoder

ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER_DECODER = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "init_std": 0.2,
}


def assert_same_on_both(model, run, inputs):
    """Errors grow with depth, so they are measured against each tensor's largest element."""
    results = on_both_devices(lambda copy, device: run(copy, **to(device, dict(inputs))), model)
    for got, wanted in zip(*results, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * max(wanted.abs().max(), 0.01))


def padded_sentences():
    ids = torch.randint(2, 64, (2, 12))
    ids[1, 8:] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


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
    config = transformers.BertConfig(vocab_size=64, intermediate_size=48, **ENCODER)
    assert_same_on_both(transformers.BertModel(config).eval(), outputs, padded_sentences())


def test_encoder_decoder():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=64, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    assert_same_on_both(model, generated, padded_sentences())


def test_vision_transformer(photograph):
    # The photograph has another size, so the model interpolates its position embeddings.
    config = transformers.Dinov2Config(image_size=518, **ENCODER)
    model = transformers.Dinov2Model(config).eval()
    assert_same_on_both(model, outputs, {"pixel_values": photograph})


def test_object_detector(photograph):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"]
    )
    config = transformers.DetrConfig(backbone_config=backbone, num_queries=10, **ENCODER_DECODER)
    model = transformers.DetrForObjectDetection(config).eval()
    assert_same_on_both(model, outputs, {"pixel_values": photograph})


def test_speech_model():
    chirp = torch.linspace(0, 60, 16_000).square().sin().numpy()
    extractor = transformers.WhisperFeatureExtractor()
    inputs = extractor(chirp, sampling_rate=16_000, return_tensors="pt")
    on_device = extractor(chirp, sampling_rate=16_000, return_tensors="pt", device="tpu")
    torch.testing.assert_close(on_device.input_features, inputs.input_features, rtol=0, atol=1e-3)
    config = transformers.WhisperConfig(**ENCODER_DECODER)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    start = torch.tensor([[config.decoder_start_token_id]])
    assert_same_on_both(model, outputs, {**inputs, "decoder_input_ids": start})


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("mixtral", {"experts_implementation": "eager", "output_router_logits": True}),
        ("mixtral", {"experts_implementation": "grouped_mm"}),
    ],
    ids=["qwen3", "mixtral", "mixtral with grouped_mm"],
)
def test_random_language_model(family, options):
    model = tiny_decoder(family, num_hidden_layers=2, **options).train()
    ids = torch.randint(model.config.vocab_size, (2, 10))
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
