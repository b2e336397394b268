"""Write `config.yaml` and `history.jsonl`: the settings that trained last, and all before them."""

import json
from pathlib import Path
from typing import Any

import yaml

from nemo_mm.training.callback import Callback, TrainerContext
from nemo_mm.training.status import writing_to
from nemo_mm.utils.files import write_text

CONFIG = "config.yaml"


def write_settings(run: Path, config: dict[str, Any], history: list[dict[str, Any]]) -> None:
    with writing_to(run):
        write_text(run / "history.jsonl", "".join(json.dumps(entry) + "\n" for entry in history))
        write_text(run / CONFIG, yaml.safe_dump(config, sort_keys=False))


class SettingsRecord(Callback):
    """A resumed job replaces the record only once it has trained a step."""

    def __init__(self, config: dict[str, Any], history: list[dict[str, Any]]) -> None:
        self._config, self._history, self._is_written = config, history, False

    def on_train_start(self, run: TrainerContext) -> None:
        if run.step == 0:
            self.on_step_end(run)

    def on_step_end(self, run: TrainerContext) -> None:
        if not self._is_written:
            write_settings(run.folder, self._config, self._history)
            self._is_written = True
