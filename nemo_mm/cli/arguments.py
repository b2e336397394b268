"""Helpers that the commands' argument parsers share."""

import argparse
from collections.abc import Callable
from typing import Any

Command = Callable[[argparse.Namespace, list[str]], int | None]
"""A command's function. It takes the options and the Hydra overrides."""


def add_command(
    commands: Any, name: str, run: Command, usage: str = "+conf=NAME"
) -> argparse.ArgumentParser:
    """Add a subcommand that calls `run`, with the docstring of `run` as its help."""
    summary = (run.__doc__ or "").partition("\n")[0]
    parser = commands.add_parser(
        name,
        help=summary,
        description=run.__doc__,
        usage=f"%(prog)s {usage} [key=value ...]",
        allow_abbrev=False,
    )
    parser.set_defaults(run=run)
    return parser


def positive(text: str) -> int:
    """Parse an argument that must be a positive integer."""
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)
