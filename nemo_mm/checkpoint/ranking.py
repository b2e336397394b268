"""Rank a run's steps by a logged metric, and open its best, its last or a named checkpoint."""

import logging
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nemo_mm.checkpoint import manifest
from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.config.schema import CheckpointConfig, EarlyStoppingConfig, ExpManagerConfig
from nemo_mm.errors import ConfigError, WeightsError
from nemo_mm.utils.files import read_metrics

log = logging.getLogger(__name__)
Metrics = Mapping[str, float | None]


class Monitor(NamedTuple):
    """A metric, and the direction in which it improves."""

    name: str
    mode: str

    @classmethod
    def for_checkpoints(cls, manager: ExpManagerConfig, logged: Collection[str]) -> "Monitor":
        own, other = manager.checkpoint_callback_params, manager.early_stopping_callback_params
        return cls._resolved(own, other, logged)

    @classmethod
    def for_early_stopping(cls, manager: ExpManagerConfig, logged: Collection[str]) -> "Monitor":
        other, own = manager.checkpoint_callback_params, manager.early_stopping_callback_params
        return cls._resolved(own, other, logged)

    @classmethod
    def _resolved(
        cls,
        own: CheckpointConfig | EarlyStoppingConfig,
        other: CheckpointConfig | EarlyStoppingConfig,
        logged: Collection[str],
    ) -> "Monitor":
        """Fill in each `auto`, from the other group of settings as far as that says anything."""
        # GRPO's loss is near 0 however good the policy is.
        usual = "eval_reward" if "eval_reward" in logged else "val_loss"
        name = next(one for one in (own.monitor, other.monitor, usual) if one != "auto")
        shared = other.mode if other.monitor in (name, "auto") else "auto"
        by_name = "min" if "loss" in name or name == "step" else "max"
        return cls(name, next(one for one in (own.mode, shared, by_name) if one != "auto"))

    def badness(self, value: float | None) -> float:
        """Return a number that is lower for a better value. A missing value is the worst."""
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value


class Ranking:
    """Knows the monitored metric of each step that was saved or validated."""

    def __init__(self, run: Path, manager: ExpManagerConfig, with_pruned: bool = True) -> None:
        self.folders: dict[int, Path] = {}
        """The folder of each whole checkpoint, by its step."""
        metrics: dict[int, Metrics] = {}
        for folder in manifest.checkpoint_folders(run):
            with suppress(WeightsError):  # a damaged one is left for the user to look at
                saved = Checkpoint.listed(folder)
                self.folders[saved.step], metrics[saved.step] = folder, saved.manifest["metrics"]
        with suppress(OSError):  # it only adds the steps whose checkpoints are gone
            for line in read_metrics(run / "metrics.jsonl") if with_pruned else ():
                if "val_loss" in line and line["step"] <= max(self.folders, default=math.inf):
                    metrics.setdefault(line["step"], line)
        self.logged = {name for own in metrics.values() for name in own}
        self.monitor = Monitor.for_checkpoints(manager, self.logged)
        name = self.monitor.name
        values = {step: {**own, "step": step}.get(name) for step, own in metrics.items()}
        self.values = {step: value for step, value in values.items() if value is not None}

    def best_first(self, steps: Collection[int]) -> list[int]:
        """Sort steps. Of two that are level, or that lack the metric, the later one is better."""
        return sorted(steps, key=lambda step: (self._badness(step), -step))

    def best(self, kept: bool = True) -> int | None:
        """Return the best step that has the metric, and with `kept` also has a checkpoint."""
        steps = self.values.keys() & self.folders if kept else self.values.keys()
        return next(iter(self.best_first(steps)), None)

    def describe(self, step: int) -> str:
        value = f" ({self.monitor.name} {self.values[step]:.4g})" if step in self.values else ""
        return f"step {step}{value}"

    def verdict_on(self, step: int) -> tuple[str, bool]:
        """Say how a step compares with the others, and return too whether one was better."""
        kept, overall = self.best(), self.best(kept=False)
        if overall is None:
            return "", False
        sentences = [] if step in self.values else [f"It has no {self.monitor.name}."]
        if kept is not None and self._badness(kept) < self._badness(step):
            sentences.append(
                f"The best is {self.describe(kept)}: pass --checkpoint best to use it."
            )
        if self._badness(overall) < min(self._badness(step), self._badness(kept)):
            sentences.append(f"The checkpoint of a better one, {self.describe(overall)}, is gone.")
        if sentences:
            return " ".join(sentences), True
        return "No other step was better." if len(self.values) > 1 else "", False

    def _badness(self, step: int | None) -> float:
        return self.monitor.badness(None if step is None else self.values.get(step))


def choose_checkpoint(run: Path, choice: str | int, ranking: Ranking) -> Checkpoint:
    """Open the checkpoint that `best` or a step's number names."""
    folders = {manifest.step_of(folder): folder for folder in manifest.checkpoint_folders(run)}
    steps = ", ".join(map(str, sorted(folders)))
    if choice == "best":
        if (best := ranking.best()) is None:
            raise ConfigError(
                f"No checkpoint of {run} has the metric {ranking.monitor.name}, so none is the "
                f"best. Give --checkpoint one of the steps {steps}, or set exp_manager."
                f"checkpoint_callback_params.monitor to one of {', '.join(sorted(ranking.logged))}."
            )
        for damaged in sorted(folders.keys() - ranking.folders.keys()):
            log.warning("%s is not whole, so it is not considered.", folders[damaged])
        return Checkpoint.open(folders[best])
    if not str(choice).isdecimal() or int(choice) not in folders:
        raise ConfigError(
            f"{run} has no checkpoint {choice!r}. Choose best, last or one of the steps {steps}."
        )
    return Checkpoint.open(folders[int(choice)])


def announce(saved: Checkpoint, ranking: Ranking | None) -> None:
    """Say which step is used, and warn if another was better."""
    if ranking is None:
        log.info("Using step %d.", saved.step)
        return
    verdict, is_beaten = ranking.verdict_on(saved.step)
    which = ", the last" if saved.step == max(ranking.folders, default=None) else ""
    text = f"Using {ranking.describe(saved.step)}{which}. {verdict}".rstrip()
    log.log(logging.WARNING if is_beaten else logging.INFO, "%s", text)
