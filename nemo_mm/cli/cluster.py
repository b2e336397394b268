"""`nemo-mm plan` and `nemo-mm doctor`."""

import argparse
from typing import Any

from nemo_mm.cli.arguments import add_command


def add_commands(commands: Any) -> None:
    add_command(commands, "doctor", doctor, usage="[+conf=NAME]")


def doctor(options: argparse.Namespace, overrides: list[str]) -> None:
    """Print versions, devices and the kernels that a run would use."""
    from nemo_mm.config import load_config
    from nemo_mm.engine.diagnosis import diagnose

    for name, text in diagnose(load_config(overrides)):
        print(f"{name:<20}{text}")
