"""The notebook for Kaggle and Colab runs on the CPU plugin, under those platforms' variables."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, ByT5Tokenizer

from forking import fork
from support import suite_variables
from tiny_models import tiny_decoder

NOTEBOOK = Path(__file__).parents[2] / "examples" / "kaggle_colab.ipynb"
ONE_HOST = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_WORKER_ID": 0, "TPU_WORKER_HOSTNAMES": "localhost"}
KAGGLE = ONE_HOST | {
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
    "TPU_PROCESS_ADDRESSES": "local",
    "CLOUD_TPU_TASK_ID": 0,
}
COLAB = ONE_HOST | {"TPU_ACCELERATOR_TYPE": "v5e-1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1"}


def run_cells(skipped_tags, parameters):
    namespace = {"__name__": "__main__"}
    for cell in json.loads(NOTEBOOK.read_text())["cells"]:
        tags = set(cell["metadata"].get("tags", ()))
        if cell["cell_type"] == "code" and not tags & skipped_tags:
            exec("".join(cell["source"]), namespace)
        if "parameters" in tags:
            namespace.update(parameters)
    history = namespace["trainer"].state.log_history
    return [entry["loss"] for entry in history if "loss" in entry]


# The check takes seconds, so only one platform runs it.
@pytest.mark.parametrize(
    ("variables", "chips", "split", "skipped_tags"),
    [(KAGGLE, 2, "data", {"install"}), (COLAB, 1, None, {"install", "check"})],
    ids=["kaggle", "colab"],
)
def test_the_notebook_fine_tunes_on_all_chips(tmp_path, variables, chips, split, skipped_tags):
    tokenizer = ByT5Tokenizer()
    model = tiny_decoder(vocab_size=len(tokenizer), hidden_size=128)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "before")
    parameters = {
        "MODEL": str(tmp_path / "before"),
        "OUTPUT": str(tmp_path / "after"),
        "TEXT": "one two " * 4,
        "STEPS": 3,
        "TOKENS_PER_ROW": 8,
        "ROWS": 4,
        "PROMPT": "one two",
        "NEW_TOKENS": 2,
    }
    variables = variables | suite_variables()
    run = fork(run_cells, skipped_tags, parameters, TORCH_TPU_CPU_DEVICES=chips, **variables)

    assert "check" in skipped_tags or "All checks passed" in run.stdout
    assert f"is split as {(split, None)}\none two" in run.stdout
    first, _, last = run.value
    row = torch.tensor([tokenizer("one two ").input_ids[:8]])
    trained = AutoModelForCausalLM.from_pretrained(tmp_path / "after")
    assert first == pytest.approx(model(row, labels=row).loss.item(), abs=0.01)
    assert trained(row, labels=row).loss < last < first
