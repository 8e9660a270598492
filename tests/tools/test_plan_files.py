"""A plan leaves the user's files as they are. None of this needs libtpu."""

import io
import json
import os
import pickle
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from mock_compiler import MockCompiler
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch import nn
from torch.utils.data import DataLoader
from transformers import (
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

from support import run_python
from tiny_models import tiny_decoder
from torch_tpu import _plan

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:.*torch.jit"
)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, fresh_accelerate):
    monkeypatch.setattr(_plan, "Compiler", MockCompiler)
    monkeypatch.chdir(tmp_path)


def contents():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@contextmanager
def plan_that_changes_nothing():
    before = contents()
    with torch.tpu.plan("v6e") as plan:
        kept = torch.ones(2, device="tpu")
        yield plan
    assert contents() == before and kept.is_tpu


def to_an_open_file(state, name):
    with Path(name).open("wb") as file:
        torch.save(state, file)


def by_way_of_a_draft(state, name):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as draft:
        torch.save(state, draft)
    Path(draft.name).replace(name)


def load_distributed(name):
    state = {"weight": torch.empty(3000)}
    dcp.load(state, checkpoint_id=name)
    return state


FORMATS = {
    "torch": (torch.save, torch.load),
    "mapped": (torch.save, lambda name: torch.load(name, mmap=True)),
    "open file": (to_an_open_file, torch.load),
    "draft": (by_way_of_a_draft, torch.load),
    "safetensors": (save_file, load_file),
    "pickle": (
        lambda state, name: Path(name).write_bytes(pickle.dumps(state)),
        lambda name: pickle.loads(Path(name).read_bytes()),
    ),
    "numpy": (lambda state, name: np.savez(name, weight=state["weight"].cpu()), np.load),
    "distributed": (lambda state, name: dcp.save(state, checkpoint_id=name), load_distributed),
}


@pytest.mark.parametrize(("save", "load"), FORMATS.values(), ids=FORMATS)
def test_a_checkpoint_is_neither_replaced_nor_left_behind(save, load, tmp_path):
    # NumPy would add this extension, and the other formats accept any name.
    old, new = "old.npz", "new.npz"
    save({"weight": torch.full([3000], 7.0)}, old)
    with plan_that_changes_nothing() as plan:
        assert load(old)["weight"][0] == 7
        for name in (old, new):
            save({"weight": torch.randn(3000, device="tpu")}, name)
            assert load(name)["weight"][0].item() == 1  # A plan makes this value up.
    assert str(tmp_path / new) in plan.spared_files and str(tmp_path / old) in str(plan)
    save({"weight": torch.full([3000], 8.0)}, old)
    assert load(old)["weight"][0] == 8


def test_captured_models():
    model, x = nn.Linear(2, 2), torch.ones(2)
    with plan_that_changes_nothing():
        torch.jit.script(model).save("script.pt")
        torch.export.save(torch.export.export(model, (x,)), "exported.pt2")
        assert sorted(contents()) == ["exported.pt2", "script.pt"]


def test_a_file_that_was_open_before_the_plan():
    with Path("weights").open("wb") as weights, Path("log").open("w") as log:
        weights.write(b"before ")
        with torch.tpu.plan("v6e"):
            torch.save(kept := torch.ones(2, device="tpu"), weights)
            print(kept.shape, file=log)
        weights.write(b"after")
    assert contents() == {"weights": b"before after", "log": b"torch.Size([2])\n"}


def rearrange_files():
    """Changes files in many ways, and returns what the job sees as it does so."""
    with Path("run/log").open("a") as log:
        log.write(" more")
    Path("run/old").rename("run/older")
    shutil.copytree("run/older", "run/copy")
    shutil.rmtree("run/stale")
    Path("run/stale/again").mkdir(parents=True)
    Path("link").write_text("through a link")
    Path("newest").symlink_to(Path("run/best").absolute())
    Path("run/second name").hardlink_to("run/log")
    seen = [Path("newest").read_text()]
    Path("newest").write_text("through a new link")
    Path("run/older/weights").unlink()
    for fail in (Path("run").rmdir, Path("run").mkdir, Path("run/old").stat, Path("no/x").touch):
        with pytest.raises(OSError) as raised:
            fail()
        seen.append(raised.type)
    return seen, contents(), sorted(os.listdir("run"))  # noqa: PTH208


def test_the_job_sees_the_changes_that_it_would_really_make():
    for name in ("log", "best", "old/weights", "old/deep/state", "stale/deep/weights"):
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text(name)
    Path("link").symlink_to("run/best")
    with plan_that_changes_nothing():
        planned = rearrange_files()
    assert planned == rearrange_files()


def test_a_call_that_cannot_be_redirected_is_refused():
    Path("weights").write_text("real")
    remove = os.remove
    with plan_that_changes_nothing():
        for change in (lambda: io.FileIO("weights", "w"), lambda: remove("weights")):
            with pytest.raises(PermissionError, match="must not change real files"):
                change()


def test_saves_in_the_background_end_within_the_plan():
    block_has_ended, saved = threading.Event(), []

    def save_late(name):
        block_has_ended.wait()
        torch.save(torch.ones(2, device="tpu"), name)
        saved.append(name)

    with ThreadPoolExecutor() as pool, plan_that_changes_nothing():
        threading.Thread(target=save_late, args=["thread"]).start()
        pool.submit(save_late, "pool")
        task = dcp.async_save({"weight": torch.ones(2, device="tpu")}, checkpoint_id="async")
        block_has_ended.set()
    assert sorted(saved) == ["pool", "thread"] and task.done() and not task.exception()


def test_downloads_and_temporary_files_stay_real():
    with torch.tpu.plan("v6e"):
        Path("hub/models--name").mkdir(parents=True)
        Path("hub/models--name/weights").write_text("downloaded")
        with tempfile.NamedTemporaryFile(), tempfile.TemporaryFile(), tempfile.TemporaryDirectory():
            batches = [batch.tpu() for batch in DataLoader(range(2), num_workers=1)]
    assert len(batches) == 2 and Path("hub/models--name/weights").read_text() == "downloaded"


def test_trainer_resumes_saves_and_rotates_its_checkpoints():
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8, (8, 4))]
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    words.pad_token = "a"

    def train(steps, resume, **options):
        model = tiny_decoder("gpt2")
        arguments = TrainingArguments(
            "run", max_steps=steps, save_steps=1, save_total_limit=1, **options
        )
        trainer = Trainer(model, arguments, train_dataset=rows, processing_class=words)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model("final")

    train(1, resume=False, use_cpu=True)
    with plan_that_changes_nothing() as plan:
        train(3, resume=True)
        assert [path.name for path in Path("run").iterdir()] == ["checkpoint-3"]
        GPT2LMHeadModel.from_pretrained("run/checkpoint-3")
        PreTrainedTokenizerFast.from_pretrained("run/checkpoint-3")
    assert plan.steps == 2 and Path("run/checkpoint-1/model.safetensors").exists()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 1)

    def training_step(self, batch, _):
        return self.linear(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_lightning_resumes_and_replaces_its_checkpoints():
    def fit(epochs, accelerator, resume=None):
        saver = lightning.pytorch.callbacks.ModelCheckpoint("run", save_last=True)
        trainer = lightning.Trainer(accelerator=accelerator, max_epochs=epochs, callbacks=saver)
        trainer.fit(Regression(), DataLoader(torch.ones(1, 2)), ckpt_path=resume)

    fit(1, "cpu")
    with plan_that_changes_nothing() as plan:
        fit(3, "tpu", resume="run/last.ckpt")
        assert torch.load("run/last.ckpt")["epoch"] == 2
    assert plan.steps == 2


def test_the_command_spares_files_until_its_process_ends(tmp_path):
    Path("weights").write_text("real")
    Path("train.py").write_text(
        "import atexit, torch\n"
        "from safetensors.torch import save_file\n"
        "model = torch.nn.Linear(2, 2).to('tpu')\n"
        "model(torch.ones(2).tpu()).sum().backward()\n"
        "save_file(model.state_dict(), 'weights')\n"
        "atexit.register(torch.save, {}, 'weights')\n"
    )
    code = """
        import runpy, sys, mock_compiler, torch_tpu._plan
        torch_tpu._plan.Compiler = mock_compiler.MockCompiler
        sys.argv[1:] = ["plan", "--chip=v6e", "--json", "train.py"]
        runpy.run_module("torch_tpu", run_name="__main__")
    """
    before = contents()
    printed = run_python(code, PYTHONPATH=Path(__file__).parent).stdout
    assert json.loads(printed)["spared_files"] == [str(tmp_path / "weights")]
    assert contents() == before
