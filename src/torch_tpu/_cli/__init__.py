"""The commands of `python -m torch_tpu`. Each command's docstring is its help text."""

import argparse
from collections.abc import Callable

from torch_tpu._cli import _cache, _doctor, _scripts


def main() -> int:
    parser = argparse.ArgumentParser("python -m torch_tpu", description="Tools for the tpu device.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    _scripts.add_plan_arguments(add(_scripts.plan))
    _scripts.add_explain_arguments(add(_scripts.explain))
    _scripts.add_run_arguments(add(_scripts.run))
    _doctor.add_arguments(add(_doctor.doctor))
    add(_cache.cache).add_argument("--clear", action="store_true", help="delete its entries")
    options = parser.parse_args()
    status: int = options.run(options)
    return status
