"""The `nemo-mm` command: arguments and display. Each command imports its code when it runs."""

import argparse
import sys
from collections.abc import Sequence

from nemo_mm import __version__
from nemo_mm.cli import cache, cluster, data, train, use
from nemo_mm.utils.console import reporting_mistakes, set_up_logging

__all__ = ["main"]

_EPILOG = """settings:
  +conf=NAME takes a recipe or your own YAML file, and key=value overrides any setting.

first run:
  nemo-mm train +conf=demo
  nemo-mm evaluate nemo_experiments/demo"""


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "nemo-mm",
        description="Train vision-language models on Megatron-Core.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"nemo_mm {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (train, data, use, cluster, cache):
        module.add_commands(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    parser = build_parser()
    options, overrides = parser.parse_known_args(sys.argv[1:] if arguments is None else arguments)
    if unknown := [word for word in overrides if word.startswith("-")]:
        parser.error(f"unknown option {unknown[0]}")
    set_up_logging()
    from nemo_mm.utils.files import using_caches

    with using_caches():
        return reporting_mistakes(lambda: options.run(options, overrides), exits=arguments is None)
