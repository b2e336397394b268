"""Decide where a job starts, whether it may, and what its checkpoints say of the run's past."""

import logging
import uuid
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import yaml

from nemo_mm.checkpoint.base_weights import BaseWeights
from nemo_mm.checkpoint.manifest import Checkpoint, find_checkpoint
from nemo_mm.config.schema import Config
from nemo_mm.config.typed import build
from nemo_mm.errors import ConfigError
from nemo_mm.training import early_stopping
from nemo_mm.training.callbacks.jsonl import MetricsFile
from nemo_mm.training.callbacks.plot import LossPlot
from nemo_mm.training.callbacks.settings_record import CONFIG, write_settings
from nemo_mm.training.changed_settings import changes_as_given
from nemo_mm.training.changes import (
    FRESH_START,
    changes_since,
    check_same_model,
    check_same_reference,
)
from nemo_mm.training.inputs import describe_inputs
from nemo_mm.training.setup import TrainSetup
from nemo_mm.training.state import TrainState
from nemo_mm.training.status import read_status, writing_to
from nemo_mm.training.streaming import keep_shard_list
from nemo_mm.utils.files import read_metrics

log = logging.getLogger(__name__)


def choose_checkpoint(config: Config, newest: Checkpoint | None) -> Checkpoint | None:
    """Choose between `newest`, the run's own newest sound checkpoint, and one that is named."""
    manager, run = config.exp_manager, config.exp_manager.run_folder
    if not manager.resume_if_exists and (newest or _logged_steps(run)):
        raise ConfigError(
            f"{run} holds a run, and exp_manager.resume_if_exists is false. {FRESH_START}"
        )
    if manager.resume_from_checkpoint:
        named = find_checkpoint(manager.resume_from_checkpoint)
        if newest is None or newest.folder.samefile(named.folder):
            return named
        # A requeued job has the same command line, and must not go back to its start.
        if newest.config.exp_manager.resume_from_checkpoint != manager.resume_from_checkpoint:
            raise ConfigError(
                f"exp_manager.resume_from_checkpoint names {named.folder}, but {run} has gone its "
                f"own way up to step {newest.step}. Choose another exp_manager.explicit_log_dir."
            )
    if newest is None and not manager.resume_ignore_no_checkpoint:
        raise ConfigError(
            f"{run} holds no checkpoint, and exp_manager.resume_ignore_no_checkpoint is false."
        )
    return newest


def admit(setup: TrainSetup, saved: Checkpoint | None, dtype: torch.dtype) -> dict[str, Any]:
    """Refuse a job that would make the folder tell of another run. Rank 0 calls this.

    Return the run's provenance: the entries of a manifest by which a later job is judged.
    """
    provenance = _provenance(setup, saved, dtype)
    keep_shard_list(setup.config, setup.order)
    return provenance


def _provenance(setup: TrainSetup, saved: Checkpoint | None, dtype: torch.dtype) -> dict[str, Any]:
    inputs, weights = describe_inputs(setup), BaseWeights(setup.spec, setup.cache)
    if saved is None:
        _check_steps_without_checkpoint(setup.config)
        history = [_history_entry(1, [], setup.config)]
        began = {"base_weights": weights.identities(), "lineage": uuid.uuid4().hex}
        return inputs | began | {"history": history}
    check_same_model(saved, setup)
    identities = weights.checked_against(saved, FRESH_START)
    check_same_reference(saved, setup)
    changes, history = changes_since(saved, setup, inputs, dtype), _history(saved)
    if setup.has_finished(TrainState(**saved.manifest["progress"])):
        if changes.of_the_task:
            limit = "trainer.max_steps or max_epochs"
            limit = (
                limit if saved.step >= setup.schedule.steps else f"{early_stopping.KEY}.patience"
            )
            raise ConfigError(
                f"{saved.folder} has reached step {saved.step} already, and was trained otherwise: "
                f"{'; '.join(changes.of_the_task)}. {FRESH_START} To train on with these changes, "
                f"raise {limit}."
            )
    elif named := [*changes.of_the_task, *changes.of_the_means]:
        log.warning("Changed since step %d: %s.", saved.step, "; ".join(named))
        history.append(_history_entry(saved.step + 1, named, setup.config))
    lineage = saved.manifest.get("lineage") or uuid.uuid4().hex
    return inputs | {"base_weights": identities, "lineage": lineage, "history": history}


def mend_finished_record(run: Path, saved: Checkpoint) -> None:
    """Make the folder agree with its last checkpoint, if a job was lost or went astray after it."""
    status = read_status(run)
    if (status.get("state"), status.get("step")) != ("finished", saved.step):
        write_settings(run, saved.manifest["config"], _history(saved))
        with writing_to(run):
            MetricsFile(run, saved.step)
        LossPlot(run).close()


def _history(saved: Checkpoint) -> list[dict[str, Any]]:
    """Return which settings held from which step. An older checkpoint knows only its own."""
    return list(saved.manifest.get("history") or [_history_entry(None, [], saved.config)])


def _history_entry(step: int | None, changes: list[str], config: Config) -> dict[str, Any]:
    return {"from_step": step, "changes": changes, "config": asdict(config)}


def _check_steps_without_checkpoint(config: Config) -> None:
    """Keep other settings from replacing a finished run of which only the record is left."""
    run = config.exp_manager.run_folder
    if not (steps := _logged_steps(run)):
        return
    changes = []
    if read_status(run).get("state") == "finished":
        with suppress(OSError, yaml.YAMLError, ConfigError):  # then there is nothing to compare
            before = build(Config, yaml.safe_load((run / CONFIG).read_bytes()))
            changes = list(changes_as_given(before, config))
    if changes:
        raise ConfigError(
            f"{run} holds a finished run without checkpoints, which was trained otherwise: "
            f"{'; '.join(changes)}. {FRESH_START}"
        )
    log.warning("%s has logged step %d but holds no checkpoint, so it starts again.", run, steps)


def _logged_steps(run: Path) -> int:
    with writing_to(run):
        return max((line["step"] for line in read_metrics(run / "metrics.jsonl")), default=0)
