"""Compiles saved programs with libtpu, for chips that this machine does not have."""

import argparse
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from torch_tpu._plan._chips import CHIPS
from torch_tpu._plan._compiler import Compiler, CompilerDied, can_isolate

LIBTPU = Path(__file__).parents[1] / "build" / "libtpu" / "libtpu" / "libtpu.so"
TOPOLOGIES = {name: chip.topology for name, chip in CHIPS.items()}
# v6e gets every program, and each other chip gets a sample of this size.
SAMPLE_SIZE = 100
PROGRAMS_PER_CHILD = 100


def obstacle():
    """Returns why libtpu cannot be started here, or None if it can."""
    if not LIBTPU.exists():
        return "libtpu is not installed: `make test-libtpu` installs it"
    if not can_isolate():
        return "libtpu must run without a network, but `unshare --net` is not allowed here"
    return None


def analyze_for(chip, paths, device_ids=()):
    """Returns the compiler's estimates for each program, or else its error as a string."""
    outcomes = []
    while len(outcomes) < len(paths):
        with closing(Compiler(TOPOLOGIES.get(chip, chip), str(LIBTPU), timeout=600)) as compiler:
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
    arguments = parser.parse_args()
    if reason := obstacle():
        sys.exit(reason)

    # A program's file is named by the hash of its text.
    distinct = {path.name: path for path in sorted(arguments.sweep.glob("programs/*/*.mlir"))}
    programs, failures = list(distinct.values()), Counter()
    if not programs:
        sys.exit(f"{arguments.sweep} holds no programs: run `make test-ops`")
    for chip in TOPOLOGIES:
        count = len(programs) if chip == "v6e" else min(SAMPLE_SIZE, len(programs))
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
