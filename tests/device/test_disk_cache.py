"""Executables on disk."""

from support import run_python

PROGRAM = """
    import torch, torch_tpu
    for dtype in (torch.float32, torch.float64, torch.int32, torch.int64):
        assert torch.ones(3, dtype=dtype, device="tpu").sum().item() == 3
    print(torch.tpu.metrics()["compilations"], torch.tpu.metrics()["disk_cache_hits"])
"""


def compiled_and_loaded(**variables):
    return tuple(map(int, run_python(PROGRAM, **variables).stdout.split()))


def test_a_damaged_entry_is_a_miss_and_is_replaced(tmp_path):
    assert compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path) == (4, 0)
    truncated, flipped, swapped, whole = sorted(tmp_path.rglob("*.xla"))
    truncated.write_bytes(truncated.read_bytes()[:-9])
    damaged = bytearray(flipped.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    flipped.write_bytes(damaged)
    swapped.write_bytes(whole.read_bytes())
    assert compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path) == (3, 1)
    assert compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path) == (0, 4)


def test_the_default_is_the_xdg_folder_and_off_disables_it(tmp_path):
    compiled_and_loaded(TORCH_TPU_CACHE_DIR="off", XDG_CACHE_HOME=tmp_path)
    assert not list(tmp_path.iterdir())
    compiled_and_loaded(TORCH_TPU_CACHE_DIR="", XDG_CACHE_HOME=tmp_path)
    assert len(list((tmp_path / "torch_tpu").rglob("*.xla"))) == 4


def test_a_folder_that_cannot_be_made_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    assert compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path / "file") == (4, 0)


def test_the_oldest_entries_go_when_the_folder_is_full(tmp_path):
    (folder := tmp_path / "executables").mkdir(mode=0o700)
    with (folder / "old.xla").open("wb") as file:
        file.truncate(3 << 30)  # Sparse, so it takes no room.
    (folder / "notes.txt").touch()
    compiled_and_loaded(TORCH_TPU_CACHE_DIR=tmp_path)
    assert not (folder / "old.xla").exists() and len(list(folder.iterdir())) == 5
