"""Compiles saved programs for chips that this machine does not have.

libtpu compiles for the TPUs, and XLA's CUDA plugin for "h100", which is a GPU.
"""

import argparse
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from torch_tpu._plan._chips import TPUS
from torch_tpu._plan._compiler import Compiler, CompilerDied, can_isolate

BUILD = Path(__file__).parents[1] / "build"
LIBTPU = BUILD / "libtpu" / "libtpu" / "libtpu.so"
CUDA_PACKAGES = BUILD / "h100"
CUDA_PLUGIN = CUDA_PACKAGES / "jax_plugins" / "xla_cuda13" / "xla_cuda_plugin.so"
TOPOLOGIES = {name: chip.topology for name, chip in TPUS.items()}
# v6e and h100 get every program, and each other chip gets a sample of this size.
SAMPLE_SIZE = 100
PROGRAMS_PER_CHILD = 100


def obstacle():
    """Returns why libtpu cannot be started here, or None if it can."""
    if not LIBTPU.exists():
        return "libtpu is not installed: `make test-libtpu` installs it"
    if not can_isolate():
        return "libtpu must run without a network, but `unshare --net` is not allowed here"
    return None


def h100_obstacle():
    """Returns why the CUDA plugin cannot be started here, or None if it can."""
    if not CUDA_PLUGIN.exists():
        return "XLA's CUDA plugin is not installed: `make test-h100` installs it"
    if not can_isolate():
        return "the compiler runs without a network, but `unshare --net` is not allowed here"
    return None


def analyze_for(chip, paths, device_ids=()):
    """Returns the compiler's estimates for each program, or else its error as a string."""
    library = CUDA_PLUGIN if chip == "h100" else LIBTPU
    outcomes = []
    while len(outcomes) < len(paths):
        with closing(Compiler(TOPOLOGIES.get(chip, chip), str(library), timeout=600)) as compiler:
            for path in paths[len(outcomes) :]:
                try:
                    outcomes.append(compiler.compile(Path(path).read_text(), device_ids))
                except RuntimeError as error:
                    outcomes.append(str(error)[:500])
                    if isinstance(error, CompilerDied):
                        break
    return outcomes


def compile_for(chip, paths, device_ids=()):
    """Returns each program's error, or None if it compiles."""
    outcomes = analyze_for(chip, paths, device_ids)
    return [outcome if isinstance(outcome, str) else None for outcome in outcomes]


def compile_missing(chip, paths, results, jobs):
    """Keeps a file of results, so that no program is compiled again after it has passed."""
    done = json.loads(results.read_text()) if results.exists() else {}
    done = {path.stem: None for path in paths if done.get(path.stem, "not tried") is None}
    missing = [path for path in paths if path.stem not in done]
    # A few large programs take most of the time, so the large ones are spread over the children.
    missing.sort(key=lambda path: path.stat().st_size)
    count = max(jobs, len(missing) // PROGRAMS_PER_CHILD)
    shares = [missing[start::count] for start in range(count)]
    with ThreadPoolExecutor(jobs) as pool, tqdm(total=len(missing), desc=chip) as progress:
        outcomes = pool.map(lambda share: compile_for(chip, share), shares)
        for share, errors in zip(shares, outcomes, strict=True):
            done |= {path.stem: error for path, error in zip(share, errors, strict=True)}
            results.write_text(json.dumps(done))
            progress.update(len(share))
    return {path: done[path.stem] for path in paths}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="the folder that pytest's --record wrote")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--h100", action="store_true", help="compile for that GPU, and for no TPU")
    parser.add_argument("--sample", type=int, help="compile at most this many programs for a chip")
    arguments = parser.parse_args()
    if reason := h100_obstacle() if arguments.h100 else obstacle():
        sys.exit(reason)

    # A program's file is named by the hash of its text.
    distinct = {path.name: path for path in sorted(arguments.sweep.glob("programs/*/*.mlir"))}
    programs, failures = list(distinct.values()), Counter()
    if not programs:
        sys.exit(f"{arguments.sweep} holds no programs: run `make test-ops`")
    for chip in ["h100"] if arguments.h100 else TOPOLOGIES:
        usual = len(programs) if chip in ("v6e", "h100") else SAMPLE_SIZE
        count = min(arguments.sample or usual, len(programs))
        chosen = sorted(programs, key=lambda path: random.Random(chip + path.name).random())[:count]
        results = arguments.sweep / f"{chip}.json"
        for path, error in compile_missing(chip, chosen, results, arguments.jobs).items():
            if error:
                failures[chip] += 1
                print(f"{chip}: {path}: {error}")
        print(f"{chip}: {count - failures[chip]} of {count} programs compile")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
