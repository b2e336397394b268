"""The `nemo-mm` command: arguments and display. Each command imports its code when it runs."""

import argparse
import sys
from collections.abc import Sequence

from nemo_mm import __version__
from nemo_mm.cli import cache, cluster, data, evaluate, train, use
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
    for module in (train, data, evaluate, use, cluster, cache):
        module.add_commands(commands)
    return parser


def _advice_on(option: str, options: argparse.Namespace) -> str:
    """Return a sentence that names our option or setting for another tool's option, or ""."""
    from nemo_mm.config.foreign_keys import setting_for_option

    name = option.lstrip("-").partition("=")[0].replace("-", "_")
    if "_" in option and name in options:
        return f". Did you mean --{name.replace('_', '-')}?"
    ours = setting_for_option(name)
    return f". Here it is {ours}. Settings look like key=value." if ours else ""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    parser = build_parser()
    options, overrides = parser.parse_known_args(sys.argv[1:] if arguments is None else arguments)
    if unknown := [word for word in overrides if word.startswith("-")]:
        parser.error(f"unknown option {unknown[0]}{_advice_on(unknown[0], options)}")
    set_up_logging()
    from nemo_mm.utils.files import using_caches

    with using_caches():
        return reporting_mistakes(lambda: options.run(options, overrides), exits=arguments is None)
