"""Compiles saved programs with libtpu, for chips that this machine does not have.

libtpu can abort on a program, and unless told otherwise it calls a cloud metadata server. So it
runs in a child process that has no network.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

LIBTPU = Path(__file__).parents[1] / "build" / "libtpu" / "libtpu" / "libtpu.so"
TOPOLOGIES = {"v5e": "v5e:1x1", "v5p": "v5p:1x1x1", "tpu7x": "tpu7x:1x1x1", "v6e": "v6e:1x1"}
# v6e gets every program, and each other chip this many.
SAMPLE_SIZE = 100
PROGRAMS_PER_CHILD = 100

NO_NETWORK = ["unshare", "--net"] + ["--map-root-user"] * (os.geteuid() != 0)
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "LIBTPU_INIT_ARGS": "--enable_runtime_uptime_telemetry=false --tpu_hbm_report_enable=false "
    "--xla_tpu_enable_diagnostic_coordinator=false --remote_coredump_enabled=false",
    "XLA_FLAGS": "",
}
CHILD = """
import json, pathlib, signal, sys
from torch_tpu import _C
library, topology, device_ids, *paths = sys.argv[1:]
for path in paths:
    signal.alarm(600)
    try:
        text = pathlib.Path(path).read_text()
        costs = _C.compile_for_topology(library, topology, text, json.loads(device_ids))
        print(json.dumps(costs), flush=True)
    except RuntimeError as error:
        print(json.dumps(str(error)[:500]), flush=True)
"""


def can_isolate():
    return subprocess.run([*NO_NETWORK, "true"], capture_output=True).returncode == 0


def analyze_for(chip, paths, device_ids=()):
    """Returns the compiler's estimates for each program, or else its error as a string."""
    outcomes = []
    while len(outcomes) < len(paths):
        command = [*NO_NETWORK, sys.executable, "-c", CHILD, LIBTPU, TOPOLOGIES.get(chip, chip)]
        command.append(json.dumps(list(device_ids)))
        with tempfile.TemporaryDirectory() as logs:
            environment = os.environ | OFFLINE | {"TPU_LOG_DIR": logs}
            child = subprocess.run(
                command + paths[len(outcomes) :], env=environment, capture_output=True, text=True
            )
        outcomes += map(json.loads, child.stdout.splitlines())
        if len(outcomes) < len(paths):
            outcomes.append(f"the compiler died, or took ten minutes: {child.stderr[-500:]}")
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
    # A few large programs take most of the time, so they are dealt out evenly.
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
    if not can_isolate():
        sys.exit("libtpu must run without a network, but `unshare --net` is not allowed here")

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
