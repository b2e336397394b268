"""`nemo-mm train`."""

import argparse
import sys
from typing import Any

from nemo_mm.cli.arguments import add_command


def add_commands(commands: Any) -> None:
    add_command(commands, "train", train)


def train(options: argparse.Namespace, overrides: list[str]) -> int:
    """Train a model, or go on with a run.

    Starts trainer.devices processes, unless torchrun or srun has started this one.
    """
    from nemo_mm.config import load_config
    from nemo_mm.config.layout import Layout
    from nemo_mm.engine.ranks import Ranks
    from nemo_mm.training import launcher

    config = load_config(overrides)
    if (
        Ranks.from_environment().launcher is None
        and (count := launcher.process_count(config.trainer)) > 1
    ):
        Ranks(size=count, local_size=count).check_counts(config.trainer)
        Layout.of(config.model, count)
        return launcher.launch([sys.executable, "-m", "nemo_mm", "train", *overrides], count)
    from nemo_mm.training import run

    run.train(config)
    return 0
