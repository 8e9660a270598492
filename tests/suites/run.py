"""Runs other projects' suites on the CPU and on the device, and judges the difference."""

import argparse
import json
import os
import subprocess
import sys
import tomllib

from suites import HERE, SUITES

sys.path.append(str(HERE.parent))
from support import QUICK_COMPILES

BUILD = HERE.parents[1] / "build" / "suites"
TIMEOUT_SECONDS = os.environ.get("TIMEOUT", "600")


def path_of(suite, device):
    return BUILD / "outcomes" / f"{suite}-{device}.jsonl"


def read_outcomes(suite, device):
    """Returns each test's latest line."""
    path = path_of(suite, device)
    lines = path.read_text().splitlines() if path.exists() else []
    return {line["name"]: line for line in map(json.loads, lines)}


def having(outcome, lines):
    return {name for name, line in lines.items() if line["outcome"] == outcome}


def exceptions(suite, is_run):
    groups = tomllib.loads((HERE / "exceptions.toml").read_text()).get(suite, [])
    return {name for group in groups if group.get("run", True) == is_run for name in group["tests"]}


def variables_of(suite, device):
    search_path = [HERE, BUILD / "site-packages", BUILD.parent / "timm"]
    return {
        "XLA_FLAGS": QUICK_COMPILES,
        **{name: value.format(device=device) for name, value in SUITES[suite].variables.items()},
        **os.environ,
        "TESTED_DEVICE": device,
        "TIMEOUT": TIMEOUT_SECONDS,
        "PYTHONPATH": os.pathsep.join(map(str, search_path)),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "TORCH_TPU_FALLBACK": "error",
        "TORCH_TPU_CACHE_DIR": str(BUILD / "cache"),
        "TORCH_TPU_CACHE_SHAPES": "off",
    }


def run_pytest(suite, device, left_out, options):
    outcomes = path_of(suite, device)
    outcomes.parent.mkdir(exist_ok=True)
    names = outcomes.with_suffix(".left-out.json")
    names.write_text(json.dumps(sorted(left_out)))
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "--no-summary"]
    command += ["-c", os.devnull, "--rootdir", ".", "-p", "no:cacheprovider"]
    command += ["-p", "torchvision_import"]
    command += [
        "-p",
        "outcomes",
        "--suite",
        suite,
        f"--outcomes={outcomes}",
        f"--leave-out={names}",
    ]
    # This method ends the worker. Otherwise later tests would wait behind the slow program.
    command += ["--timeout", TIMEOUT_SECONDS, "--timeout-method", "thread"]
    command += ["--max-worker-restart", "100", *options]
    command += SUITES[suite].options
    variables = variables_of(suite, device)
    # The device learns shapes from earlier tests. New processes keep that within one path.
    for path in SUITES[suite].paths:
        status = subprocess.run([*command, path], cwd=BUILD / suite, env=variables).returncode
        # Status 1 means that some tests failed, and 5 that none was left to run.
        if status not in (0, 1, 5):
            sys.exit(f"pytest could not run {path} of {suite} on {device}")


def run(suite, resume, options):
    # The CPU's outcomes last, because the suites and torch are pinned.
    run_pytest(suite, "cpu", read_outcomes(suite, "cpu"), options)
    if not resume:
        path_of(suite, "tpu").unlink(missing_ok=True)
    left_out = having("failed", read_outcomes(suite, "cpu")) | exceptions(suite, is_run=False)
    left_out |= having("passed", read_outcomes(suite, "tpu"))
    run_pytest(suite, "tpu", left_out, options)


def judge(suite):
    """Returns the suite's row of the table, and a list of complaints."""
    cpu, tpu = read_outcomes(suite, "cpu"), read_outcomes(suite, "tpu")
    excepted, not_run = exceptions(suite, is_run=True), exceptions(suite, is_run=False)
    failed = having("failed", tpu) - not_run
    passed = {name for name in having("passed", tpu) if tpu[name]["uses_device"]}
    # A test that never touches the device proves nothing, so it does not count.
    counted = having("passed", cpu) - (having("passed", tpu) - passed)
    # The suite itself skips these tests on the device, or defines them for the CPU alone.
    skipped = counted - passed - failed - not_run
    counted -= skipped
    only_here = (passed | failed) - counted

    complaints = [f"fails without an exception: {name}" for name in sorted(failed - excepted)]
    complaints += [f"has a stale exception: {name}" for name in sorted(excepted - failed)]
    share = len(counted & passed) / len(counted)
    if share < SUITES[suite].required:
        complaints.append(f"only {share:.1%} pass")

    cells = [
        suite,
        len(counted),
        f"{len(counted & passed)} ({share:.1%})",
        len(skipped),
        f"{len(only_here & passed)} of {len(only_here)}",
    ]
    return f"| {' | '.join(map(str, cells))} |", [f"{suite}: {text}" for text in complaints]


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--resume", action="store_true", help="keep what passed in the last run")
    parser.add_argument("--jobs", default="1")
    arguments, options = parser.parse_known_args()
    for suite in arguments.only:
        run(suite, arguments.resume, ["--numprocesses", arguments.jobs, *options])

    rows, complaints = zip(*map(judge, arguments.only), strict=True)
    print("| Suite | Pass on the CPU | Pass on the device | Skipped here | Run only here |")
    print("|---|---|---|---|---|", *rows, sep="\n")
    sys.exit("\n".join(text for texts in complaints for text in texts) or None)


if __name__ == "__main__":
    main()
