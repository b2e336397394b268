"""A model, loaded whole into this process or spread over the ranks of a job."""

import gc
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from nemo_mm.checkpoint.load import load_weights
from nemo_mm.checkpoint.saved_model import SavedModel
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.batches.micro_batch import MicroBatch, collate
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.sample import Sample
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.engine.machine import inspect_machine
from nemo_mm.engine.mesh import MeshPosition
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.engine.ranks import Ranks
from nemo_mm.engine.rendezvous import Rendezvous
from nemo_mm.errors import ConfigError
from nemo_mm.inference.replicas import Replicas
from nemo_mm.inference.rollout import Prompt
from nemo_mm.models.family import family_of
from nemo_mm.objectives.base import make_objective
from nemo_mm.utils.patching import Patches

if TYPE_CHECKING:  # it loads Megatron
    from nemo_mm.inference.local_rollout import LocalRollout

log = logging.getLogger(__name__)
Item = TypeVar("Item")
Result = TypeVar("Result")


class TrainedModel:
    """It computes only inside `with model:`. In between, it holds its weights and nothing else."""

    rollout: "LocalRollout"
    _chunks: list[Any]

    def __init__(
        self, location: str | Path, overrides: Sequence[str] = (), choice: str | int | None = None
    ) -> None:
        """`choice` names one of a run's checkpoints, as in `SavedModel.open`."""
        saved = SavedModel.open(location, overrides, choice)
        self._location, self.config, self.processor = location, saved.config, saved.processor
        spec, settings = saved.processor.spec, saved.config.model
        # It is made now, while the run's plugins are in force.
        self._objective = make_objective(settings) if spec.scores else None
        self._patches: list[Patches] = []
        self.replicas = Replicas()
        self._position = self._find_position()
        self.device, self.dtype = self._position.machine.device, self._position.machine.dtype
        with self:
            self.load(saved)

    def _find_position(self) -> MeshPosition:
        config, width = self.config, self.processor.spec.decoder.kv_channels
        if keys := _splitting_keys(config.model):
            log.warning("%s is ignored, as the model is loaded into one process.", keys[0])
        return MeshPosition(inspect_machine(config.trainer, config.model, _alone(), width))

    def load(self, saved: SavedModel) -> None:
        """Build the model with these weights, in the place of any that it has."""
        # Megatron loads only now, since the machine decides what it may import.
        from nemo_mm.inference.local_rollout import LocalRollout
        from nemo_mm.models.build import build_model

        if hasattr(self, "rollout"):  # the two models need not fit at once
            del self.rollout, self._chunks
            gc.collect()
        self.saved = saved
        processor, settings, position = self.processor, self.config.model, self._position
        decoder = processor.spec.decoder
        given = settings.pipeline_layers if position.dims.pp > 1 else None
        layers = given or position.dims.split_layers(
            decoder.num_layers, 0, 0, decoder.deepstack_layers
        )
        model = build_model(
            processor.spec, saved.vocabulary, settings, layers, position, processor.media
        )
        for parameter in model.placements:
            parameter.requires_grad = False
        with self.replicas.failing_together():
            load_weights(model.placements, saved.weights)
        self._chunks = [chunk.eval() for chunk in model.chunks]
        self.rollout = LocalRollout(self._chunks, position, processor, settings)

    def __enter__(self) -> "TrainedModel":
        from nemo_mm.engine.single_process import run_alone

        with Patches() as patches:
            run_alone(self._position.machine, patches)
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

    def pack(self, library: MediaLibrary, samples: Sequence[Sample]) -> MicroBatch:
        """Return one micro-batch of the samples, with their pixels."""
        batch = collate(list(enumerate(samples)), self._alignment)
        return replace(batch, pixels=list(map(library.load, batch.media)))

    def losses(
        self, prompts: Sequence[Prompt], samples: Sequence[Sample | None]
    ) -> list[tuple[float, int]]:
        """Return each sample's mean loss and its number of targets, or zeros for no sample.

        Each sample's prompt has just been answered, and lends it pixels and the tower's output.
        """

        def on_device(pair: tuple[Prompt, Sample | None]) -> DeviceBatch | None:
            prompt, sample = pair
            if sample is None:
                return None
            host = collate([(0, sample)], self._alignment)
            places = list(map(prompt.sample.media.index, host.media))
            known = prompt.tower_output or {}
            encoded = {at: known[to].to(self.device) for at, to in enumerate(places) if to in known}
            host = replace(host, pixels=[prompt.pixels[to] for to in places])
            return DeviceBatch(host, self.device, tower_output=encoded or None)

        measured = self._forward(
            list(zip(prompts, samples, strict=True)),
            on_device,
            lambda output, _: (-output.log_probs.mean().item(), len(output.log_probs)),
        )
        return [one or (0.0, 0) for one in measured]

    def scores(
        self, items: Sequence[Item], pack: Callable[[Item], MicroBatch]
    ) -> list[dict[str, list[float]]]:
        """Return for each item's micro-batch its sequences' scores by name."""

        def read(output: HeadOutput, batch: DeviceBatch) -> dict[str, list[float]]:
            assert self._objective is not None
            scores = self._objective.named_scores(output, batch)
            return {name: values.tolist() for name, values in scores.items()}

        return self._forward(items, lambda item: DeviceBatch(pack(item), self.device), read)

    @torch.no_grad()
    def logits(self, batch: MicroBatch) -> Tensor:
        """Return the logits [targets, vocabulary]. The model must be in one process."""
        (whole,) = self._chunks
        return whole(DeviceBatch(batch, self.device, outputs=frozenset({"logits"}))).logits

    @property
    def _alignment(self) -> int:
        return self._position.dims.token_multiple(self.config.model.fp8)

    def _forward(
        self,
        items: Sequence[Item],
        on_device: Callable[[Item], DeviceBatch | None],
        read: Callable[[HeadOutput, DeviceBatch], Result],
    ) -> list[Result]:
        """Run each item's micro-batch. An item without one gets None."""
        from nemo_mm.engine.pipeline import run_forward

        with self.replicas.failing_together():
            own = list(map(on_device, self.replicas.share(items)))
        # Experts need equally many passes of all replicas, and virtual stages a multiple of these.
        stages = self._position.dims.pp
        count = stages * -(-len(items) // (stages * self.replicas.count))
        padding = collate([], self._alignment)
        padded = [*own, *[None] * (count - len(own))]
        results: list[Any] = run_forward(
            self._chunks,
            [batch or DeviceBatch(padding, self.device) for batch in padded],
            lambda output, batch: read(output, batch) if batch in own else None,
        )
        return self.replicas.join(results[: len(own)])


class _SpreadModel(TrainedModel):
    """This is one rank's share of the model. It computes until `job` is closed."""

    def __init__(
        self,
        location: str | Path,
        overrides: Sequence[str],
        choice: str,
        ranks: Ranks,
        job: Patches,
    ) -> None:
        self._ranks, self._job = ranks, job
        super().__init__(location, overrides, choice)

    def _find_position(self) -> MeshPosition:
        trainer, spec = self.config.trainer, self.processor.spec
        settings = family_of(spec).fit_settings(self.config.model, spec)
        dims = ParallelDims.of(settings, self._ranks.size)
        dims = dims.fitted_to(spec.decoder, settings.pipeline_layers)
        rendezvous = Rendezvous(self._ranks, trainer.startup_timeout_seconds)
        ranks = rendezvous.placed_ranks()
        ranks.check_counts(trainer)
        machine = inspect_machine(trainer, settings, ranks, spec.decoder.kv_channels)

        from nemo_mm.engine.runtime import Runtime

        runtime = self._job.enter_context(Runtime(ranks, dims, machine, trainer, rendezvous))
        self.replicas = Replicas(runtime)
        return runtime

    def __enter__(self) -> "TrainedModel":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


@contextmanager
def on_all_ranks(
    location: str | Path, overrides: Sequence[str], choice: str
) -> Iterator[TrainedModel]:
    """Load a model over all the ranks that a launcher has started, or else into this process."""
    with Patches() as job:
        if (ranks := Ranks.from_environment()).size > 1:
            yield _SpreadModel(location, overrides, choice, ranks, job)
        else:
            yield job.enter_context(TrainedModel(location, overrides, choice))


def _splitting_keys(settings: ModelConfig) -> list[str]:
    keys = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
    return [f"model.{key}" for key in keys if getattr(settings, key) > 1]


def _alone() -> Ranks:
    """Place the model on this rank's GPU under a launcher, and else on the current one."""
    local_rank = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID", "")
    if local_rank.isdigit():
        return Ranks(local_rank=int(local_rank) % max(torch.cuda.device_count(), 1))
    return Ranks(local_rank=torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
