"""Runs nanoGPT's own scripts, which are in the current folder. nanoGPT has no tests."""

import os
import pickle
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

DEVICE = os.environ["TESTED_DEVICE"]
TEXT = "the quick brown fox jumps over the lazy dog. "
TRAINING = {
    "dataset": "fox",
    "n_layer": 6,
    "n_head": 2,
    "n_embd": 32,
    "block_size": 32,
    "batch_size": 8,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "warmup_iters": 5,
    "max_iters": 60,
    "eval_interval": 30,
    "eval_iters": 2,
}

eager_and_compiled = pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def in_a_copy_with_data(tmp_path, monkeypatch):
    for script in Path.cwd().glob("*.py"):
        shutil.copy(script, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    torch.compiler.reset()

    folder = tmp_path / "data" / "fox"
    folder.mkdir(parents=True)
    letters = dict(enumerate(sorted(set(TEXT))))
    numbers = {letter: number for number, letter in letters.items()}
    tokens = np.array([numbers[letter] for letter in TEXT * 50], np.uint16)
    tokens.tofile(folder / "train.bin")
    tokens.tofile(folder / "val.bin")
    meta = {"vocab_size": len(letters), "itos": letters, "stoi": numbers}
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))


@pytest.fixture
def run(monkeypatch, capsys):
    def run_script(script, **options):
        options = {"device": DEVICE, "compile": False} | options
        arguments = [f"--{name}={value}" for name, value in options.items()]
        monkeypatch.setattr("sys.argv", [script, *arguments])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out

    return run_script


def losses_in(output):
    return [float(loss) for loss in re.findall(r"iter \d+: loss ([^,]+)", output)]


@eager_and_compiled
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_training_has_the_cpus_losses(run, dtype, compile):
    options = TRAINING | {"dtype": dtype, "max_iters": 10}
    expected = losses_in(run("train.py", **options, device="cpu"))
    assert len(expected) == 11
    actual = losses_in(run("train.py", **options, compile=compile))
    assert actual == pytest.approx(expected, abs=2e-3)


@eager_and_compiled
def test_training_with_dropout_resumes_and_learns(run, compile):
    options = TRAINING | {"dropout": 0.1, "bias": True, "compile": compile}
    first = losses_in(run("train.py", **options | {"max_iters": 30}))
    second = losses_in(run("train.py", **options, init_from="resume"))
    assert len(second) == 31
    assert second[-1] < second[0] < first[0] / 2


@eager_and_compiled
def test_greedy_sampling_gives_the_cpus_text(run, compile):
    run("train.py", **TRAINING)
    options = {"start": "the q", "num_samples": 1, "max_new_tokens": 60, "top_k": 1}
    expected = run("sample.py", **options, device="cpu").splitlines()[-2]
    assert expected.startswith("the quick")
    assert run("sample.py", **options, compile=compile).splitlines()[-2] == expected


def test_samples_differ_and_follow_the_seed(run):
    run("train.py", **TRAINING | {"max_iters": 30})
    options = {"start": "t", "num_samples": 2, "max_new_tokens": 40, "temperature": 2.0}
    output = run("sample.py", **options)
    *_, first, _, second, _ = output.splitlines()
    assert first != second
    assert run("sample.py", **options) == output
