"""DPO's reference model: the policy with other values in its trained weights, or another model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nemo_mm.config.architecture import Architecture, part_of
from nemo_mm.config.assembled import adapter_origin
from nemo_mm.config.describe import describe_model
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.processor import Processor
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.pipeline import finish_gathering, run_forward
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.shards import Shard
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import ConfigError
from nemo_mm.models.assembly import Model, build_model
from nemo_mm.objectives.dpo import answer_log_probs
from nemo_mm.training.job import Job, typical_sample
from nemo_mm.weights.loading import load_weights
from nemo_mm.weights.origins import Weights

_PREFIX = "reference."
_FIRST_ADAPTER = "default"


def reference_weights(job: Job) -> Weights:
    """Where the reference starts from. Nothing is read yet."""
    model, architecture = job.config.model, job.architecture
    if model.dpo.ref_model:
        model = _other_model(model)
        architecture = describe_model(model)
        _check_same_inputs(job, model, architecture)
    elif model.dpo.ref_adapter_name not in (None, _FIRST_ADAPTER):
        origin = adapter_origin(
            str(model.dpo.ref_adapter_name), "model.dpo.ref_adapter_name", model, architecture
        )
        architecture = replace(architecture, origins=[origin, *architecture.origins])
    return Weights(architecture, model, job.cache)


def _other_model(model: ModelConfig) -> ModelConfig:
    return ModelConfig(
        restore_from_path=model.dpo.ref_model,
        encoder_seq_length=model.encoder_seq_length,
        make_vocab_size_divisible_by=model.make_vocab_size_divisible_by,
        compile_kernels=model.compile_kernels,
        moe_grouped_gemm=model.moe_grouped_gemm,
        data=model.data,
    )


def _check_same_inputs(job: Job, model: ModelConfig, architecture: Architecture) -> None:
    """Both models read the same micro-batches."""
    tokenizer = Processor.from_config(
        replace(model, tokenizer=job.config.model.tokenizer), architecture
    ).tokenizer

    def inputs(of: Architecture) -> list[Any]:
        tower = of.tower and [of.tower.image_size, of.tower.patch_dim, of.tower.keeps_class_token]
        audio = of.audio and [of.audio.window_seconds, of.audio.stack]
        return [tower, of.projector.merged_side, audio, of.lita, of.marks]

    ours, theirs = (t.pretrained.get_vocab() for t in (job.processor.tokenizer, tokenizer))
    if inputs(architecture) != inputs(job.architecture) or not theirs.items() <= ours.items():
        raise ConfigError(
            f"model.dpo.ref_model={model.restore_from_path} must have the policy's tokenizer, and "
            "take pictures of the same size for as many tokens."
        )
    if job.layout.fitted_to(architecture.decoder, None) != job.layout:
        raise ConfigError("model.dpo.ref_model has experts, so set model.sequence_parallel=true.")


class Reference:
    """A copy of what trains, swapped in for a pass. All that is frozen is the policy's own."""

    def __init__(self, job: Job, runtime: Runtime, policy: Model) -> None:
        self._job, self._runtime, self._policy = job, runtime, policy
        self._values: dict[Tensor, Tensor] = {
            parameter: torch.zeros_like(parameter)
            for parameter in policy.placements
            if parameter.requires_grad
        }

    def load(self, weights: Weights) -> None:
        has_adapter = self._job.config.model.dpo.ref_adapter_name
        shards = self._shards(self._values)
        weights.fill(shard for shard in shards if has_adapter or part_of(shard.key) != "adapter")

    def restore(self, stored: StoredTensors) -> bool:
        """False if the checkpoint holds no reference."""
        if not any(key.startswith(_PREFIX) for key in stored.shapes):
            return False
        stored.fill(self._shards(self._values, _PREFIX))
        return True

    def shards(self) -> list[Shard]:
        return self._shards(
            {p: value for p, value in self._values.items() if p in self._policy.own}, _PREFIX
        )

    @torch.no_grad()
    def move_towards_policy(self, share: float) -> None:
        for parameter, value in self._values.items():
            value.lerp_(parameter, share)

    @contextmanager
    def in_place_of(self, models: Sequence[Any]) -> Iterator[Sequence[Any]]:
        finish_gathering(models)  # else the policy's weights could land in the reference's
        self._swap()
        try:
            yield models
        finally:
            self._swap()

    def score(self, models: Sequence[Any], batches: Sequence[DeviceBatch]) -> list[Tensor]:
        """On the last stage, for each micro-batch [pairs, 2]."""

        def read(log_probs: Tensor, batch: DeviceBatch) -> Tensor:
            items, answers = batch.host.answers()
            return answer_log_probs(
                log_probs, batch.put(answers), len(items) // 2, self._job.config.model.dpo
            )

        with self.in_place_of(models) as chunks:
            return run_forward(chunks, [self._own_view(batch) for batch in batches], read)

    def _own_view(self, batch: DeviceBatch) -> DeviceBatch:
        return replace(batch, wants="log_probs", balance_losses={})

    def _swap(self) -> None:
        for parameter, value in self._values.items():
            self._values[parameter], parameter.data = parameter.data, value

    def _shards(self, values: dict[Tensor, Tensor], prefix: str = "") -> list[Shard]:
        placements = self._policy.placements
        return [
            shard
            for p, value in values.items()
            for shard in placements[p].shards(value, prefix=prefix)
        ]


class OtherModel(Reference):
    def __init__(self, job: Job, runtime: Runtime, policy: Model) -> None:
        self._job, self._runtime, self._policy, self._values = job, runtime, policy, {}
        settings = _other_model(job.config.model)
        architecture = reference_weights(job).architecture
        layers = replace(job.costs, layers=architecture.decoder.num_layers).balance(
            job.layout, typical_sample(job.data.corpus)
        )
        size = max(job.vocabulary.size, architecture.decoder.vocab_size)
        self._model = build_model(
            architecture,
            replace(job.vocabulary, size=size, trained_ids=()),
            settings,
            layers,
            runtime,
        )

    def load(self, weights: Weights) -> None:
        load_weights(self._model.placements, weights)

    def restore(self, stored: StoredTensors) -> bool:
        return False

    @contextmanager
    def in_place_of(self, models: Sequence[Any]) -> Iterator[Sequence[Any]]:
        yield self._model.chunks

    def _own_view(self, batch: DeviceBatch) -> DeviceBatch:
        return replace(super()._own_view(batch), tower_output=None)
