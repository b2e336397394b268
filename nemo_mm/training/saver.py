"""Save checkpoints while training goes on, and prune old ones once a newer one is whole."""

import logging
import math
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nemo_mm.config import checkpoint
from nemo_mm.config.schema import CheckpointConfig, seconds
from nemo_mm.data.text.tokenizer_files import save_tokenizer
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.shards import Shard
from nemo_mm.engine.tensor_files import write_shards
from nemo_mm.errors import WeightsError, first_line
from nemo_mm.files import write_text
from nemo_mm.models.assembly import Model
from nemo_mm.training.job import Job
from nemo_mm.training.progress import Progress
from nemo_mm.training.resume import data_identity
from nemo_mm.training.stepper import Stepper
from nemo_mm.weights.loading import Referred
from nemo_mm.weights.model_card import model_card
from nemo_mm.weights.saved_model import describe_run

log = logging.getLogger(__name__)
_UNFINISHED = "partial_"


class Saver:
    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        model: Model,
        stepper: Stepper,
        referred: Referred,
        tower: str | None,
    ):
        self._job, self._runtime, self._model, self._stepper = job, runtime, model, stepper
        self._run = job.config.exp_manager.run_folder
        self._settings = job.config.exp_manager.checkpoint_callback_params
        self._left_out = referred.keys
        self._common = describe_run(job.config, job.processor, job.vocabulary) | {
            "referred": referred.digests,
            "data": data_identity(job),
            "precision": str(runtime.machine.dtype).removeprefix("torch."),
            "tower": tower,
        }
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._last_save = time.monotonic()
        for leftover in self._run.glob(f"checkpoints/{_UNFINISHED}*") if runtime.is_leader else ():
            shutil.rmtree(leftover)

    def is_due(self, step: int) -> bool:
        """In this rank's view; clocks differ."""
        every, interval = self._settings.every_n_train_steps, self._settings.train_time_interval
        by_time = interval is not None and time.monotonic() - self._last_save >= seconds(interval)
        return by_time or bool(every and step % every == 0)

    def has_failed(self) -> bool:
        return (
            self._writing is not None
            and self._writing.done()
            and self._writing.exception() is not None
        )

    def save(self, progress: Progress, metrics: dict[str, float]) -> None:
        """A collective."""
        if not self._job.config.exp_manager.create_checkpoint_callback:
            return
        self.wait()
        shards = self._shards()
        if self._settings.async_save:
            shards = [shard._replace(data=shard.data.to("cpu", copy=True)) for shard in shards]
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        state = {
            "progress": asdict(progress),
            "optimizer": self._stepper.optimizer.counters(),
            "objective": self._stepper.objective.state(),
            "metrics": finite,
        }
        self._writing = self._thread.submit(
            self._write, progress.step, shards, self._common | state
        )
        self._last_save = time.monotonic()
        if not self._settings.async_save:
            self.wait()

    def wait(self) -> None:
        """A collective. Raises on all ranks if the save failed on one."""
        writing, self._writing = self._writing, None
        if writing is not None:
            with self._runtime.together():
                writing.result()

    def close(self) -> None:
        """Lets a save that is under way finish, without asking the other ranks."""
        self._thread.shutdown()

    def _shards(self) -> list[Shard]:
        placements = self._model.placements
        shards = self._stepper.optimizer.shards(with_copies=False)
        shards += self._stepper.objective.shards()
        for parameter, placement in placements.items():
            if parameter in self._model.own and not (
                parameter.requires_grad or placement.key in self._left_out
            ):
                shards += placement.shards(parameter)
        return shards

    def _write(self, step: int, shards: list[Shard], manifest: dict[str, Any]) -> None:
        folder = checkpoint.folder_for(self._run, step)
        partial = folder.with_name(_UNFINISHED + folder.name)
        try:
            write_shards(partial, shards, self._runtime.checkpoint_group)
            if self._runtime.is_leader:
                save_tokenizer(self._job.processor.tokenizer.pretrained, partial / "tokenizer")
                checkpoint.seal(partial, folder, manifest)
                prune(self._run, self._settings, step)
                write_text(
                    self._run / "README.md",
                    model_card(self._job.config, self._job.architecture, step),
                )
        except OSError as error:
            if self._runtime.is_leader:
                shutil.rmtree(partial, ignore_errors=True)
            raise WeightsError(
                f"Cannot write the checkpoint {folder} ({first_line(error)}); is the disk full? "
                "Earlier checkpoints are untouched: make room and start the job again."
            ) from error


def prune(run: Path, settings: CheckpointConfig, latest: int) -> None:
    """Keep the latest, and the best `save_top_k`."""
    if settings.save_top_k == -1:
        return
    whole = []
    for folder in checkpoint.checkpoint_folders(run):
        try:
            whole.append(checkpoint.Checkpoint.open(folder))
        except WeightsError:
            continue  # left for the user to look at
    sign = 1 if settings.mode == "min" else -1

    def rank(saved: checkpoint.Checkpoint) -> tuple[float, int]:
        value = (saved.manifest["metrics"] | {"step": saved.step}).get(settings.monitor)
        return math.inf if value is None else sign * value, -saved.step

    for saved in sorted(whole, key=rank)[settings.save_top_k :]:
        if saved.step != latest:  # renamed first, so that no half-deleted checkpoint is ever seen
            shutil.rmtree(
                saved.folder.rename(saved.folder.with_name(_UNFINISHED + saved.folder.name))
            )
