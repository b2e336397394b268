"""A model, loaded whole into this process."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from nemo_mm.checkpoint.load import load_weights
from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.data.batches.micro_batch import MicroBatch
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.sample import Sample
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.machine import inspect_machine
from nemo_mm.engine.mesh import MeshPosition
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import ConfigError
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.texts import answer_in_words, load_prompts
from nemo_mm.objectives.base import make_objective
from nemo_mm.utils.patching import Patches


class TrainedModel:
    """It computes only inside `with model:`. In between, it holds its weights and nothing else."""

    def __init__(self, location: str | Path, overrides: Sequence[str] = ()) -> None:
        saved = SavedModel.open(location, overrides)
        self._location, self.config, self.processor = location, saved.config, saved.processor
        spec, settings = saved.processor.spec, saved.config.model
        self._machine = inspect_machine(
            saved.config.trainer, settings, _alone(), spec.decoder.kv_channels
        )
        self.device, self.dtype = self._machine.device, self._machine.dtype
        # It is made now, while the run's plugins are in force.
        self._objective = make_objective(settings) if spec.scores else None
        self._patches: list[Patches] = []
        with self:
            # Megatron loads only now, since the machine decides what it may import.
            from nemo_mm.inference.local_rollout import LocalRollout
            from nemo_mm.models.build import build_model

            layers, position = [spec.decoder.num_layers], MeshPosition(self._machine)
            model = build_model(
                spec, saved.vocabulary, settings, layers, position, self.processor.media
            )
            for parameter in model.placements:
                parameter.requires_grad = False
            load_weights(model.placements, saved.weights)
        self._stage = model.chunks[0].eval()
        self.rollout = LocalRollout(model.chunks, position, self.processor, settings)

    def __enter__(self) -> "TrainedModel":
        from nemo_mm.engine.single_process import run_alone

        with Patches() as patches:
            run_alone(self._machine, patches)
            self._patches.append(patches.pop_all())
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.pop().close()

    def require(self, scores: bool) -> "TrainedModel":
        """Refuse to generate with a reward model, or to score with any other."""
        if bool(self.processor.spec.scores) != scores:
            article, command = ("no", "generate") if scores else ("a", "score")
            raise ConfigError(
                f"{self._location} is {article} reward model. Use `nemo-mm {command}`."
            )
        return self

    def generate(
        self,
        library: MediaLibrary,
        prompts: Sequence[Sample],
        sampling: Sampling,
        on_text: Callable[[str], None] | None = None,
    ) -> list[str]:
        """Generate an answer to each prompt, and pass text to `on_text` as it comes."""
        loaded = load_prompts(library, prompts)
        return answer_in_words(self.rollout, self.processor, loaded, sampling, on_text)

    @torch.no_grad()
    def log_probs(self, batch: MicroBatch) -> Tensor:
        """Return each target's log-probability [targets]."""
        return self._stage(DeviceBatch(batch, self._machine.device)).log_probs

    @torch.no_grad()
    def logits(self, batch: MicroBatch) -> Tensor:
        """Return the logits [targets, vocabulary]."""
        on_device = DeviceBatch(batch, self._machine.device, outputs=frozenset({"logits"}))
        return self._stage(on_device).logits

    @torch.no_grad()
    def scores(self, batch: MicroBatch) -> dict[str, Tensor]:
        """Return each sequence's scores by name, as the objective reads them off the head."""
        on_device = DeviceBatch(batch, self._machine.device)
        assert self._objective is not None
        return self._objective.named_scores(self._stage(on_device), on_device)


def _alone() -> Ranks:
    """Place the model on this rank's GPU under a launcher, and else on the current one."""
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID", "")
    if local_rank.isdigit():
        return Ranks(local_rank=int(local_rank) % max(torch.cuda.device_count(), 1))
    return Ranks(local_rank=torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
