"""Each example learns or matches the CPU. The suite forbids fallbacks."""

import functools
import importlib
import re
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import demo
import dlrm
import llama
import lora
import mingpt
import pytest
import qwen
import resnet
import torch
import unet
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoTokenizer

from common.language import greedy_tokens
from common.pretrained import load_weights, open_model
from forking import fork_ranks, run_script
from support import reset_accelerate
from tiny_models import tiny_decoder

EXAMPLES = Path(llama.__file__).parent
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
DECODERS = {
    "llama": {"rope_parameters": LLAMA_3_ROPE, "tie_word_embeddings": True},
    "qwen2": {},
    "qwen3_moe": qwen.SMALL_EXPERTS | {"norm_topk_prob": True},
}
SENTENCE = "one two three four five six seven. "


@functools.cache
def small_tokenizer():
    """Returns a tokenizer with a real chat template, whose only words are those of SENTENCE."""
    real = AutoTokenizer.from_pretrained(qwen.SMALL_TOKENIZER)
    return real.train_new_from_iterator([SENTENCE * 2], vocab_size=320)


def save_decoder(folder, kind):
    """Saves a tiny model and its tokenizer in `folder`, and returns transformers' own model."""
    tokenizer = small_tokenizer()
    model = tiny_decoder(
        kind, vocab_size=len(tokenizer), head_dim=32, initializer_range=0.2, **DECODERS[kind]
    )
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model


def run(example, flags):
    return example.main(flags.split())


def on_both(example, flags):
    tpu, cpu = (run(example, f"{flags} --device {device}") for device in ("tpu", "cpu"))
    assert tpu[0].losses == pytest.approx(cpu[0].losses, rel=1e-4)
    return tpu, cpu


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(SENTENCE * 20)
    return tmp_path / "text"


@pytest.mark.parametrize("kind", DECODERS)
def test_the_decoder_is_that_of_transformers(tmp_path, kind):
    reference, device = save_decoder(tmp_path, kind), torch.device("tpu")
    model, _, folder = open_model(str(tmp_path))
    load_weights(model, folder, device)
    prompts = [list(range(5, 25)), [7, 8, 9]]
    steps = list(greedy_tokens(model, prompts, 4, device))
    for prompt, tokens in zip(prompts, zip(*steps, strict=True), strict=True):
        logits = reference(torch.tensor([[*prompt, *tokens]])).logits[0]
        assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == list(tokens)
    actual = model(torch.tensor([[*prompt, *tokens]]).to(device))[0]
    torch.testing.assert_close(actual.cpu(), logits, rtol=1e-4, atol=1e-5)


def test_the_pretrained_llama_knows_a_capital():
    _, (answer,) = llama.main(["--steps=0", "--new-tokens=2", "--prompt=The capital of France is"])
    assert answer.startswith(" Paris")


@pytest.mark.parametrize(("example", "kind"), [(llama, "llama"), (qwen, "qwen3_moe")])
def test_fine_tuning_and_generation_match_the_cpu(example, kind, tmp_path, text):
    save_decoder(tmp_path, kind)
    flags = f"--model {tmp_path} --text {text} --steps 3 --length 8 --new-tokens 3 --prompt one"
    (job, answers), (_, expected) = on_both(example, flags)
    assert answers == expected and len(job.losses) == 3


def test_qwen_writes_a_random_model_for_itself_on_every_rank():
    flags = ["--experts", "--steps", "0", "--new-tokens", "2", "--prompt", "one"]
    first, _ = fork_ranks(2, run_script, EXAMPLES / "qwen.py", *flags)
    assert "weights are random.\n> one\n" in first.stdout


def test_lora_resumes_and_follows_the_cpu(tmp_path, capsys):
    save_decoder(tmp_path, "llama")
    paragraphs = ["one two three four five " + "six " * count for count in range(4, 12)]
    (tmp_path / "text").write_text("\n\n".join(paragraphs))

    def losses(flags):
        try:
            return run(lora, f"--model {tmp_path} --text {tmp_path}/text --batch-size 2 {flags}")
        finally:
            reset_accelerate()

    losses(f"--steps 2 --checkpoint {tmp_path}/run")
    resumed = losses(f"--steps 4 --checkpoint {tmp_path}/run")
    assert re.search(r"resuming from .*checkpoint-2\n(.*\n)*losses on tpu", capsys.readouterr().out)
    assert resumed == pytest.approx(losses("--steps 4 --cpu"), rel=1e-3)


def test_the_demo_agrees_with_the_cpu(tmp_path, text, capsys):
    save_decoder(tmp_path, "llama")
    run(demo, f"--model {tmp_path} --text {text} --steps 3 --length 12 --new-tokens 2")
    printed = capsys.readouterr().out
    assert len(set(re.findall(r"(\d+) tokens long", printed))) > 1
    assert "fallbacks: none\nThe losses agree" in printed


def test_mingpt_learns_a_text_and_resumes_exactly(tmp_path, text, capsys):
    flags = f"--text {text} --batch-size 2 --new-tokens 30"
    whole, written = run(mingpt, f"{flags} --steps 80")
    assert whole.losses[-1] < whole.losses[0] / 10 and "four five" in written
    assert re.fullmatch(
        r"training: \S+ tokens/s, \S+ ms a step;.* MiB", capsys.readouterr().out.splitlines()[-1]
    )
    run(mingpt, f"{flags} --steps 3 --checkpoint {tmp_path}")
    resumed, _ = run(mingpt, f"{flags} --steps 6 --checkpoint {tmp_path}")
    assert resumed.losses == pytest.approx(whole.losses[3:6], rel=1e-5)


def test_dlrm_learns_as_the_cpu_does():
    on_both(dlrm, "--rows 2000 --steps 3 --batch-size 100")
    assert run(dlrm, "--rows 30000 --steps 250 --batch-size 100")[1] > 0.7


@contextmanager
def fewer_stages():
    """Cuts the ResNet and the U-Net down to the fewest stages that have every kind of block."""
    name, _, kernels, side = resnet.SIZES["small"]
    depths = (1, 1)

    def load_first_stages(path):
        weights, model = load_file(path), resnet.ResNet(depths, kernels)
        weights["fc.weight"] = weights["fc.weight"][:, : model.fc.in_features]
        return {key: weights[key] for key in model.state_dict()}

    unet_side, widths, rate = unet.SIZES["small"]
    with (
        mock.patch.dict(resnet.SIZES, small=(name, depths, kernels, side)),
        mock.patch.object(resnet, "load_file", load_first_stages),
        mock.patch.dict(unet.SIZES, small=(unet_side, widths[:1], rate)),
    ):
        yield


@pytest.mark.optimized
def test_resnet_classifies_as_the_cpu_does_and_learns():
    assert run(resnet, "--steps 0")[1] == run(resnet, "--steps 0 --device cpu")[1]
    with fewer_stages():
        _, _, accuracy = run(resnet, "--steps 40 --batch-size 16")
    assert accuracy > 0.7


@pytest.mark.optimized
def test_unet_learns_and_draws(tmp_path):
    with fewer_stages():
        job, _ = run(unet, f"--steps 60 --batch-size 8 --output {tmp_path}/samples.png")
    assert sum(job.losses[-10:]) / 10 < job.losses[0] / 2
    with Image.open(tmp_path / "samples.png") as picture:
        assert picture.size == (108, 108) and len(picture.getcolors(108 * 108)) > 100


SHORT_RUNS = {
    "llama": "--model {folder}/llama --text {text} --length 8 --new-tokens 2",
    "qwen": "--model {folder}/qwen3_moe --text {text} --length 8 --new-tokens 2 --prompt one",
    "resnet": "--data {folder}/images --images {folder}/images/0/0.png",
    "dlrm": "--rows 2000",
    "mingpt": "--text {text} --new-tokens 2",
    "unet": "--data {folder}/images --output {folder}/samples.png",
}


@pytest.fixture
def short_flags(name, tmp_path, text):
    """Returns the flags for a short run of the example `name`, and writes the files they name."""
    for kind in ("llama", "qwen3_moe"):
        save_decoder(tmp_path / kind, kind)
    for number in range(20):
        (folder := tmp_path / "images" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        pixels = torch.randint(256, (8, 8), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(folder / f"{number}.png")
    return SHORT_RUNS[name].format(folder=tmp_path, text=text)


def run_briefly(name, flags):
    """Returns the example's losses. The U-Net draws few samples, in few steps."""
    with mock.patch.multiple(unet, SAMPLING_STEPS=2, GRID=2):
        job, *_ = run(importlib.import_module(name), flags)
    return job.losses


def first_gradients(checkpoint):
    """Returns a multiple of the first step's gradients. Adagrad keeps only their magnitudes."""
    states = torch.load(checkpoint / "rank0-of-1.pt", "cpu")["optimizer"]["state"].values()
    gradients = [
        state["exp_avg"] if "exp_avg" in state else state["sum"].sqrt() for state in states
    ]
    return torch.cat([gradient.float().flatten() for gradient in gradients])


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bfloat16") for name in SHORT_RUNS), ("resnet", "float32")]
)
def test_a_compiled_step_has_the_loss_and_gradients_of_an_eager_one(
    name, dtype, short_flags, tmp_path
):
    def first_step(folder, how):
        flags = f"{short_flags} {how} --steps 1 --batch-size 8 --checkpoint {folder}"
        # The whole ResNet is compiled in float32, where its gradients can be compared.
        with fewer_stages() if (name, dtype) == ("resnet", "bfloat16") else nullcontext():
            (loss,) = run_briefly(name, flags)
        return loss, first_gradients(folder)

    # Dynamo would otherwise count earlier tests' graphs towards its limit, and then run eagerly.
    torch.compiler.reset()
    # The U-Net trains on noise, which the CPU would draw differently.
    reference = "tpu" if name == "unet" else "cpu"
    expected_loss, expected = first_step(tmp_path / "eager", f"--device {reference}")
    loss, gradients = first_step(tmp_path / "compiled", f"--compile --dtype {dtype}")
    assert loss == pytest.approx(expected_loss, rel=0.05)
    # In bfloat16, this ResNet's first gradients are mostly rounding error, on the CPU as well.
    if (name, dtype) != ("resnet", "bfloat16"):
        assert (gradients - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("dlrm", ""),
        ("llama", "--parallel fsdp"),
        ("llama", "--parallel tensor"),
        ("qwen", ""),
        ("mingpt", ""),
    ],
)
def test_two_ranks_resume_to_the_result_of_one(name, more, short_flags, tmp_path):
    flags = f"{short_flags} {more}"
    batch_size = 4 if "tensor" in more else 8
    alone = run_briefly(name, f"{flags} --batch-size {batch_size} --steps 4 --device cpu")
    for steps in (2, 4):
        arguments = f"{flags} --batch-size 4 --steps {steps} --checkpoint {tmp_path}/run".split()
        printed = fork_ranks(2, run_script, EXAMPLES / f"{name}.py", *arguments)[0].stdout
    first, last = map(float, re.search(r"loss: (\S+) at first, (\S+) at last", printed).groups())
    assert "resuming after step 2" in printed
    assert [first, last] == pytest.approx(alone[2:], abs=2e-4)


@fewer_stages()
def run_briefly_with_fewer_stages(name, flags):
    return run_briefly(name, flags)


@fewer_stages()
def initial_weights(name):
    if name == "resnet":
        return load_file(hf_hub_download(resnet.SIZES["small"][0], "model.safetensors"))
    torch.manual_seed(0)
    return unet.UNet(unet.SIZES["small"][1]).state_dict()


@pytest.mark.parametrize("name", ["resnet", "unet"])
def test_two_ranks_train_and_keep_the_same_weights(name, short_flags, tmp_path):
    flags = f"{short_flags} --batch-size 4 --steps 2 --dtype bfloat16 --checkpoint {tmp_path}/run"
    fork_ranks(2, run_briefly_with_fewer_stages, name, flags)
    first, second = (torch.load(path, "cpu")["model"] for path in (tmp_path / "run").iterdir())
    start = initial_weights(name)
    for key in (key for key in first if key.endswith("weight")):
        assert first[key].equal(second[key]), key
        # Adam moves a weight by about 0.002 a step. The ResNet's last layer is a new one.
        assert key == "fc.weight" or 1e-3 < (first[key] - start[key]).abs().max() < 1e-2, key
