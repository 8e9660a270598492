"""Damaged entries of the disk cache. `make fuzz` tries many more."""

import os

from forking import fork_python

CASES = int(os.environ.get("FUZZ_CASES", "15"))


def test_whatever_stands_in_an_entrys_place_is_a_miss(tmp_path):
    code = f"""
        import os, pathlib, random, torch, torch_tpu
        from torch_tpu import _C

        def compilations():
            _C.forget_executables()
            torch.tpu.reset_metrics()
            assert torch.arange(4).to("tpu").sum().item() == 6
            return torch.tpu.metrics()["compilations"]

        compilations()
        (path,) = pathlib.Path({str(tmp_path)!r}).rglob("*.xla")
        random.seed(0)
        for _ in range({4 * CASES}):
            intact = path.read_bytes()
            start = random.randrange(random.choice([64, len(intact)]))
            end = start + random.choice([0, 1, 8, len(intact)])
            filler = random.choice([b"", b"\\n", bytes(8), random.randbytes(1), intact[:start]])
            path.write_bytes(damaged := intact[:start] + filler + intact[end:])
            assert compilations() == (damaged != intact), (start, end, filler)

        links = (lambda p: p.symlink_to("/dev/zero"), lambda p: p.symlink_to(p))
        for make in (os.mkfifo, *links, os.mkdir):
            path.unlink()
            make(path)
            assert compilations() == 1
    """
    fork_python(code, TORCH_TPU_CACHE_DIR=tmp_path)
