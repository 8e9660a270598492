"""An error that is still pending never costs the checkpoint that was there."""

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import CheckpointException

from support import hidden

SAVERS = {
    "torch.save": lambda state, folder: torch.save(state, folder / "last.pt"),
    "the old format": lambda state, folder: torch.save(
        state, str(folder / "last.pt"), _use_new_zipfile_serialization=False
    ),
    "safetensors": lambda state, folder: safetensors.torch.save_file(state, folder / "last.st"),
    "distributed": lambda state, folder: dcp.save(
        state, storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    ),
}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def bad_value():
    return torch.ones(3).to("tpu")[hidden([3])]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("damage", ["a lost value", "an update that was left out"])
@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_save_that_raises_leaves_the_old_files(save, damage, tmp_path):
    state = {"first": torch.ones(2).to("tpu"), "second": torch.ones(1).to("tpu")}
    save(state, tmp_path)
    before = contents(tmp_path)
    state["first"] += 1
    if damage == "a lost value":
        state["second"] = bad_value()
    else:
        state["second"] += bad_value()
    with pytest.raises((IndexError, CheckpointException), match="out of bounds"):
        save(state, tmp_path)
    assert contents(tmp_path) == before


def test_a_file_that_is_open_already_gets_the_last_good_values(tmp_path):
    weight = torch.ones(1).to("tpu").add_(1)
    weight += bad_value()
    with pytest.raises(IndexError), (tmp_path / "last.pt").open("wb") as file:
        torch.save(weight, file)
    assert torch.load(tmp_path / "last.pt").item() == 2


def test_an_error_in_another_tensor_does_not_stop_a_save(tmp_path):
    bad = bad_value()
    torch.save(torch.ones(1).to("tpu") * 2, tmp_path / "last.pt")
    assert torch.load(tmp_path / "last.pt").item() == 2
    with pytest.raises(IndexError):
        bad.item()
