"""Each example learns or matches the CPU. The suite forbids fallbacks."""

import re
from pathlib import Path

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
from accelerate.state import AcceleratorState
from PIL import Image
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from common.language import greedy_tokens
from common.pretrained import load_weights, open_model
from support import run_ranks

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
slow = pytest.mark.slow


def save_decoder(folder, kind):
    """Returns transformers' own model."""
    tokenizer = AutoTokenizer.from_pretrained(qwen.SMALL_TOKENIZER)
    sizes = qwen.SMALL | DECODERS[kind] | {"hidden_size": 32, "num_hidden_layers": 1}
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), initializer_range=0.2, **sizes)
    model = AutoModelForCausalLM.from_config(config).eval()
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
    (tmp_path / "text").write_text("one two three four five six seven. " * 20)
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


@slow
def test_the_pretrained_llama_knows_a_capital():
    _, (answer,) = llama.main(["--steps=0", "--new-tokens=2", "--prompt=The capital of France is"])
    assert answer.startswith(" Paris")


@pytest.mark.parametrize(("example", "kind"), [(llama, "llama"), (qwen, "qwen3_moe")])
def test_fine_tuning_and_generation_match_the_cpu(example, kind, tmp_path, text):
    save_decoder(tmp_path, kind)
    flags = f"--model {tmp_path} --text {text} --steps 3 --length 8 --new-tokens 3 --prompt one"
    (job, answers), (_, expected) = on_both(example, flags)
    assert answers == expected and len(job.losses) == 3


def test_lora_resumes_and_follows_the_cpu(tmp_path, capsys):
    save_decoder(tmp_path, "llama")
    paragraphs = ["one two three four five " + "six " * count for count in range(4, 12)]
    (tmp_path / "text").write_text("\n\n".join(paragraphs))

    def losses(flags):
        try:
            return run(lora, f"--model {tmp_path} --text {tmp_path}/text --batch-size 2 {flags}")
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)

    losses(f"--steps 2 --checkpoint {tmp_path}/run")
    resumed = losses(f"--steps 4 --checkpoint {tmp_path}/run")
    assert re.search(r"resuming from .*checkpoint-2\n(.*\n)*losses on tpu", capsys.readouterr().out)
    assert resumed == pytest.approx(losses("--steps 4 --cpu"), rel=1e-3)


@slow
def test_the_demo_agrees_with_the_cpu(tmp_path, text, capsys):
    save_decoder(tmp_path, "llama")
    run(demo, f"--model {tmp_path} --text {text} --steps 3 --length 12 --new-tokens 2")
    printed = capsys.readouterr().out
    assert len(set(re.findall(r"(\d+) tokens long", printed))) > 1 and "The losses agree" in printed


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


@slow
def test_resnet_classifies_as_the_cpu_does_and_learns():
    _, labels, accuracy = run(resnet, "--steps 60 --batch-size 16")
    assert labels == run(resnet, "--steps 0 --device cpu")[1] and accuracy > 0.7


@slow
def test_unet_learns_and_draws(tmp_path):
    job, _ = run(unet, f"--steps 80 --batch-size 8 --output {tmp_path}/samples.png")
    assert sum(job.losses[-10:]) / 10 < job.losses[0] / 2
    with Image.open(tmp_path / "samples.png") as picture:
        assert picture.size == (108, 108) and len(picture.getcolors(108 * 108)) > 100


SHORT_RUNS = {
    "llama": "--model {folder} --text {text} --length 8 --new-tokens 2",
    "qwen": "--experts --text {text} --length 8 --new-tokens 2 --prompt one",
    "resnet": "",
    "dlrm": "--rows 2000",
    "mingpt": "--text {text} --new-tokens 2",
    "unet": "--output {folder}/samples.png",
}


@slow
@pytest.mark.parametrize("name", SHORT_RUNS)
def test_compiled_in_bfloat16(name, tmp_path, text):
    save_decoder(tmp_path, "llama")
    flags = SHORT_RUNS[name].format(folder=tmp_path, text=text) + " --steps 2 --batch-size 8"
    plain, fast = (
        run(globals()[name], flags + more)[0] for more in ("", " --compile --dtype bfloat16")
    )
    assert fast.losses[0] == pytest.approx(plain.losses[0], rel=0.05)


@slow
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
def test_two_ranks_resume_to_the_result_of_one(name, more, tmp_path, text):
    save_decoder(tmp_path, "llama")
    flags = f"{SHORT_RUNS[name].format(folder=tmp_path, text=text)} {more}"
    batch_size = 4 if "tensor" in more else 8
    alone, _ = run(globals()[name], f"{flags} --batch-size {batch_size} --steps 4")
    for steps in (2, 4):
        arguments = f"{flags} --batch-size 4 --steps {steps} --checkpoint {tmp_path}/run".split()
        printed = run_ranks(2, EXAMPLES / f"{name}.py", *arguments).stdout
    first, last = map(float, re.search(r"loss: (\S+) at first, (\S+) at last", printed).groups())
    assert "resuming after step 2" in printed
    assert [first, last] == pytest.approx(alone.losses[2:], abs=2e-4)


@slow
@pytest.mark.parametrize("name", ["resnet", "unet"])
def test_two_ranks_keep_the_same_weights(name, tmp_path):
    flags = SHORT_RUNS[name].format(folder=tmp_path)
    arguments = f"{flags} --batch-size 4 --steps 2 --dtype bfloat16 --checkpoint {tmp_path}/run"
    run_ranks(2, EXAMPLES / f"{name}.py", *arguments.split(), XLA_FLAGS="")
    first, second = (torch.load(path, "cpu")["model"] for path in (tmp_path / "run").iterdir())
    assert all(first[key].equal(second[key]) for key in first if key.endswith("weight"))
