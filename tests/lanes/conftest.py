"""Leaves out the tests that are marked `whole_lane`, unless --sweep is given."""

import sys
from pathlib import Path

# The lanes run the checks and the examples of these folders.
sys.path += [str(Path(__file__).parents[1] / name) for name in ("distributed", "examples")]


def pytest_configure(config):
    config.addinivalue_line("markers", "whole_lane: not in a lane's slice, so it needs --sweep")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sweep"):
        items[:] = [item for item in items if not item.get_closest_marker("whole_lane")]
