"""The reference model: the policy with other values in its trained weights, or another model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nemo_mm.checkpoint.adapters import adapter_origin
from nemo_mm.checkpoint.load import load_weights
from nemo_mm.checkpoint.resolve import resolve_model
from nemo_mm.checkpoint.weights import WeightLoader
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec, part_of
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.pipeline import finish_gathering, run_forward
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.shards import Shard
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import ConfigError
from nemo_mm.models.build import LocalModel, build_model
from nemo_mm.models.processing import build_processor
from nemo_mm.objectives.base import ReferenceOptions
from nemo_mm.training.setup import TrainSetup, typical_sample
from nemo_mm.utils.files import changed_fields, fingerprint

_PREFIX = "reference."
_FIRST_ADAPTER = "default"


def reference_weights(setup: TrainSetup, options: ReferenceOptions) -> WeightLoader:
    """Return the weights that the reference starts from. Nothing is read yet."""
    model, spec = setup.config.model, setup.spec
    if options.model:
        model = _other_model(model, options)
        spec = resolve_model(model)
        _check_same_inputs(setup, model, spec, f"{options.key}.ref_model")
    elif options.adapter and options.adapter != _FIRST_ADAPTER:
        source = adapter_origin(options.adapter, f"{options.key}.ref_adapter_name", model, spec)
        spec = replace(spec, origins=[source, *spec.origins])
    return WeightLoader(spec, model, setup.cache)


def reference_identities(setup: TrainSetup, options: ReferenceOptions) -> list[str]:
    """Return the hash of the reference, and then any by which earlier versions knew it."""
    weights = reference_weights(setup, options)
    values = [weights.identity(), bool(options.adapter)]
    if not options.model:  # it has the policy's shape
        return [fingerprint(values)]
    shape = changed_fields(weights.spec.without_sources())
    return [fingerprint([*values, shape]), fingerprint(values)]


def _other_model(model: ModelConfig, options: ReferenceOptions) -> ModelConfig:
    return ModelConfig(
        restore_from_path=options.model,
        route=model.route,
        encoder_seq_length=model.encoder_seq_length,
        make_vocab_size_divisible_by=model.make_vocab_size_divisible_by,
        compile_kernels=model.compile_kernels,
        moe_grouped_gemm=model.moe_grouped_gemm,
        data=model.data,
    )


def _check_same_inputs(setup: TrainSetup, model: ModelConfig, spec: ModelSpec, key: str) -> None:
    """Refuse a reference model that cannot read the policy's micro-batches."""
    processor = build_processor(replace(model, tokenizer=setup.config.model.tokenizer), spec)
    tokenizer = processor.tokenizer

    def inputs(of: ModelSpec) -> list[Any]:
        tower = of.tower and [of.tower.image_size, of.tower.patch_dim, of.tower.keeps_class_token]
        audio = of.audio and [of.audio.window_seconds, of.audio.stack]
        own = of.published and of.published.processor
        return [tower, of.projector.merged_side, audio, of.lita, of.marks, own or None]

    ours, theirs = (t.pretrained.get_vocab() for t in (setup.processor.tokenizer, tokenizer))
    is_alike = type(processor) is type(setup.processor) and inputs(spec) == inputs(setup.spec)
    if not is_alike or not theirs.items() <= ours.items():
        raise ConfigError(
            f"{key}={model.restore_from_path} must have the policy's route and tokenizer, and "
            "take images of the same size for as many tokens."
        )
    if setup.dims.fitted_to(spec.decoder, None) != setup.dims:
        raise ConfigError(f"{key} has experts, so set model.sequence_parallel=true.")


class Reference:
    """A copy of the trained weights, swapped in for a pass. Frozen weights are the policy's."""

    def __init__(
        self, setup: TrainSetup, options: ReferenceOptions, runtime: Runtime, policy: LocalModel
    ) -> None:
        self._setup, self._options, self._policy = setup, options, policy
        self._values: dict[Tensor, Tensor] = {
            parameter: torch.zeros_like(parameter)
            for parameter in policy.placements
            if parameter.requires_grad
        }

    def load(self, weights: WeightLoader) -> None:
        has_adapter = self._options.adapter
        shards = self._shards(self._values)
        weights.fill(shard for shard in shards if has_adapter or part_of(shard.key) != "adapter")

    def restore(self, stored: StoredTensors) -> bool:
        """Load the reference from a checkpoint. Return False if the checkpoint holds none."""
        if not any(key.startswith(_PREFIX) for key in stored.shapes):
            return False
        stored.fill(self._shards(self._values, _PREFIX))
        return True

    def shards(self) -> list[Shard]:
        return self._shards(
            {p: value for p, value in self._values.items() if p in self._policy.owned}, _PREFIX
        )

    @torch.no_grad()
    def move_towards_policy(self, share: float) -> None:
        for parameter, value in self._values.items():
            value.lerp_(parameter, share)

    @contextmanager
    def in_place_of(self, chunks: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Yield model chunks that compute the reference, for the length of the block."""
        finish_gathering(chunks)  # else the policy's weights could land in the reference's
        self._swap()
        try:
            yield chunks
        finally:
            self._swap()

    def score(self, chunks: Sequence[Any], batches: Sequence[DeviceBatch]) -> list[Tensor]:
        """Return each micro-batch's log-probabilities [sequences], on the last stage."""
        views, objective = (
            [self._reference_batch(batch) for batch in batches],
            self._setup.objective,
        )
        with self.in_place_of(chunks) as reference:
            return run_forward(
                reference, views, lambda output, _: objective.sequence_log_probs(output)
            )

    def _reference_batch(self, batch: DeviceBatch) -> DeviceBatch:
        return replace(batch, outputs=frozenset({"log_probs"}), aux_losses={})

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
    """A reference that is a separate model, with chunks of its own."""

    def __init__(
        self, setup: TrainSetup, options: ReferenceOptions, runtime: Runtime, policy: LocalModel
    ) -> None:
        self._setup, self._options, self._policy, self._values = setup, options, policy, {}
        settings = _other_model(setup.config.model, options)
        spec = reference_weights(setup, options).spec
        flops = replace(
            setup.flops, layers=spec.decoder.num_layers, first_layers=spec.decoder.deepstack_layers
        )
        layers = flops.balance(setup.dims, typical_sample(setup.data.corpus))
        size = max(setup.vocabulary.size, spec.decoder.vocab_size)
        self._model = build_model(
            spec,
            replace(setup.vocabulary, size=size, trained_ids=()),
            settings,
            layers,
            runtime,
            setup.processor.media,
        )

    def load(self, weights: WeightLoader) -> None:
        load_weights(self._model.placements, weights)
        self._model.check_loaded()

    def restore(self, stored: StoredTensors) -> bool:
        return False

    @contextmanager
    def in_place_of(self, chunks: Sequence[Any]) -> Iterator[Sequence[Any]]:
        yield self._model.chunks

    def _reference_batch(self, batch: DeviceBatch) -> DeviceBatch:
        return replace(super()._reference_batch(batch), tower_output=None)
