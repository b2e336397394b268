"""Write `metrics.jsonl`: one line per logged step and one per validation, each step once."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from nemo_mm.training.callbacks.logger import MetricsLogger
from nemo_mm.utils.files import read_metrics, write_text


class MetricsFile(MetricsLogger):
    def __init__(self, run: Path, resumed_step: int) -> None:
        """Drop the lines of steps after `resumed_step`, since those will be trained again."""
        self.path = path = run / "metrics.jsonl"
        kept = [record for record in read_metrics(path) if record["step"] <= resumed_step]
        write_text(path, "".join(json.dumps(record) + "\n" for record in kept))

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with self.path.open("a") as file:
            file.write(json.dumps({"step": step} | finite) + "\n")
