"""The command `nemo-mm train`."""

import argparse
import sys
from typing import Any

from nemo_mm.cli.arguments import add_command


def add_commands(commands: Any) -> None:
    add_command(commands, "train", train)


def train(options: argparse.Namespace, overrides: list[str]) -> int:
    """Train a model, or resume a run.

    Starts trainer.devices processes, unless torchrun or srun has started this one.
    """
    from nemo_mm.config import load_config
    from nemo_mm.training.launcher import launch, ranks_to_start
    from nemo_mm.training.status import RunStatus
    from nemo_mm.utils.rank_errors import remove_spent_claims

    remove_spent_claims()  # under srun, nothing of ours outlives the ranks to do it
    config = load_config(overrides)
    run = config.exp_manager.run_folder
    with RunStatus(run).recording_failure():
        count = ranks_to_start(config)
    if count:
        return launch([sys.executable, "-m", "nemo_mm", "train", *overrides], count, run)
    from nemo_mm.training.run import train_rank

    train_rank(config, owns_process=True)
    return 0
