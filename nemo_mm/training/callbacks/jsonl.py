"""`metrics.jsonl`: one line per logged step and one per validation, each step once."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nemo_mm.training.callbacks.logger import MetricsLogger
from nemo_mm.utils.files import write_text


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """A line that a kill cut short is left out."""
    records = []
    for line in path.read_text(errors="replace").splitlines() if path.exists() else ():
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


class MetricsFile(MetricsLogger):
    def __init__(self, run: Path, resumed_step: int) -> None:
        """Steps after `resumed_step` will be trained again, so their lines go."""
        self.path = path = run / "metrics.jsonl"
        kept = [record for record in read_metrics(path) if record["step"] <= resumed_step]
        write_text(path, "".join(json.dumps(record) + "\n" for record in kept))

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self.path.open("a") as file:
            file.write(json.dumps({"step": step} | finite) + "\n")
