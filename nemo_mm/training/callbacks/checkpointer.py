"""Save checkpoints while training goes on, and prune old ones once a newer one is trusted."""

import logging
import math
import shutil
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from nemo_mm.checkpoint import manifest
from nemo_mm.checkpoint.load import OmittedWeights
from nemo_mm.checkpoint.model_card import model_card
from nemo_mm.checkpoint.ranking import Ranking
from nemo_mm.checkpoint.saved_model import describe_run
from nemo_mm.config.schema import ExpManagerConfig, seconds
from nemo_mm.data.text.tokenizer_files import save_tokenizer
from nemo_mm.engine.quantized_weight import frozen_shards
from nemo_mm.engine.shards import Shard
from nemo_mm.engine.tensor_files import write_shards
from nemo_mm.errors import WeightsError, first_line
from nemo_mm.training.callback import Callback, TrainerContext
from nemo_mm.training.trainer import Trainer
from nemo_mm.utils.files import write_text

log = logging.getLogger(__name__)
_UNFINISHED = "partial_"


class CheckpointManager(Callback):
    def __init__(self, trainer: Trainer, omitted: OmittedWeights, facts: dict[str, Any]) -> None:
        """Prepare to save. `facts` are further entries for each manifest, which rank 0 writes."""
        self._trainer, self._runtime = trainer, trainer.runtime
        self._setup = setup = trainer.setup
        self._run = setup.config.exp_manager.run_folder
        self._settings = setup.config.exp_manager.checkpoint_callback_params
        self._omitted = omitted.keys
        self._common = describe_run(setup.config, setup.processor, setup.vocabulary) | {
            "referred": omitted.digests,
            "precision": str(self._runtime.machine.dtype).removeprefix("torch."),
            **facts,
        }
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._last_save = time.monotonic()
        self._untrusted: list[int] = []
        """The steps that this job has saved, and that have not yet pushed out older ones."""
        trainer.guard.wait_for_saves = self._wait
        if self._runtime.is_rank_zero:
            for leftover in self._run.glob(f"checkpoints/{_UNFINISHED}*"):
                shutil.rmtree(leftover)

    def on_step_end(self, run: TrainerContext) -> None:
        self._prune_if_trusted()
        every, interval = self._settings.every_n_train_steps, self._settings.train_time_interval
        by_time = interval is not None and time.monotonic() - self._last_save >= seconds(interval)
        # A save that has failed is raised on all ranks as the next one begins.
        has_failed = self._writing and self._writing.done() and self._writing.exception()
        if by_time or has_failed or (every and run.step % every == 0):
            run.request_checkpoint()

    def on_checkpoint(self, run: TrainerContext, metrics: Mapping[str, float]) -> None:
        self._wait()
        shards = self._trainer.shards() + self._frozen_shards()
        if self._settings.async_save:
            shards = [shard._replace(data=shard.data.to("cpu", copy=True)) for shard in shards]
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        content = self._common | self._trainer.state_dict() | {"metrics": finite}
        self._writing = self._thread.submit(self._write, run.step, shards, content)
        self._untrusted.append(run.step)
        self._queue_pruning()
        self._last_save = time.monotonic()
        if not self._settings.async_save:
            self._wait()

    def on_train_end(self, run: TrainerContext) -> None:
        self._prune_if_trusted()
        self._wait()

    def close(self) -> None:
        """Let a save that is under way finish, without asking the other ranks."""
        self._thread.shutdown()

    def _wait(self) -> None:
        """Wait for the last save. If it has failed on one rank, raise on all."""
        writing, self._writing = self._writing, None
        if writing is not None:
            with self._runtime.raise_on_all_ranks():
                writing.result()

    def _prune_if_trusted(self) -> None:
        if self._untrusted and self._untrusted[0] <= self._trainer.guard.trusted_step:
            self._queue_pruning()

    def _queue_pruning(self) -> None:
        """Have old checkpoints pruned, once the save that is under way has succeeded."""
        trusted = self._trainer.guard.trusted_step
        self._untrusted = [step for step in self._untrusted if step > trusted]
        self._writing = self._thread.submit(self._prune, self._writing, trusted)

    def _prune(self, writing: Future[None] | None, trusted: int) -> None:
        if writing is not None:
            writing.result()
        if self._runtime.is_rank_zero:
            try:
                prune(self._run, self._setup.config.exp_manager, trusted)
            except OSError as error:
                log.warning("Cannot delete an old checkpoint: %s", error)

    def _frozen_shards(self) -> list[Shard]:
        """Return the frozen weights that no persistent file holds, such as random ones."""
        model, shards = self._trainer.model, []
        for parameter, placement in model.placements.items():
            is_needed = not parameter.requires_grad and placement.key not in self._omitted
            if is_needed and parameter in model.owned:
                shards += frozen_shards(parameter, placement)
        return shards

    def _write(self, step: int, shards: list[Shard], content: dict[str, Any]) -> None:
        folder = manifest.folder_for(self._run, step)
        partial = folder.with_name(_UNFINISHED + folder.name)
        try:
            write_shards(partial, shards, self._runtime.checkpoint_group)
            if self._runtime.is_rank_zero:
                save_tokenizer(self._setup.processor.tokenizer.pretrained, partial / "tokenizer")
                manifest.seal(partial, folder, content)
                write_text(
                    self._run / "README.md",
                    model_card(self._setup.config, self._setup.spec, step),
                )
        except OSError as error:
            if self._runtime.is_rank_zero:
                shutil.rmtree(partial, ignore_errors=True)
            raise WeightsError(
                f"Cannot write the checkpoint {folder} ({first_line(error)}); is the disk full? "
                "Earlier checkpoints are untouched: make room and start the job again."
            ) from error


def prune(run: Path, manager: ExpManagerConfig, trusted: int) -> None:
    """Of the checkpoints up to the step `trusted`, keep the latest and the best `save_top_k`."""
    if (kept := manager.checkpoint_callback_params.save_top_k) == -1:
        return
    ranking = Ranking(run, manager, with_pruned=False)
    steps = [step for step in ranking.folders if step <= trusted]
    for step in ranking.best_first(steps)[kept:]:
        if step != max(steps):  # renamed first, so that no half-deleted checkpoint is ever seen
            folder = ranking.folders[step]
            shutil.rmtree(folder.rename(folder.with_name(_UNFINISHED + folder.name)))
