"""The reference model: the policy with other values in its trained weights, or another model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nemo_mm.checkpoint.adapters import adapter_origin
from nemo_mm.checkpoint.weights import WeightLoader
from nemo_mm.config.model_spec import part_of
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.pipeline import finish_gathering, run_forward
from nemo_mm.engine.runtime import Runtime
from nemo_mm.engine.shards import Shard
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import ConfigError
from nemo_mm.models.build import LocalModel
from nemo_mm.objectives.base import ReferenceOptions
from nemo_mm.training.second_model import SecondModel, SecondModelSource
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.files import changed_fields, fingerprint

_PREFIX = "reference."
_FIRST_ADAPTER = "default"


def reference_weights(setup: TrainSetup, options: ReferenceOptions) -> WeightLoader:
    """Return the weights that the reference starts from. Nothing is read yet."""
    model, spec = setup.config.model, setup.spec
    if options.model:
        return _other_model(setup, options).weights()
    if options.adapter and options.adapter != _FIRST_ADAPTER:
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


def _other_model(setup: TrainSetup, options: ReferenceOptions) -> SecondModelSource:
    """Resolve the named reference model, and refuse one that cannot read the policy's batches."""
    assert options.model is not None
    source = SecondModelSource.resolve(setup, f"{options.key}.ref_model", options.model)
    processor = source.processor()
    ours, theirs = (one.tokenizer.pretrained.get_vocab() for one in (setup.processor, processor))
    if not source.takes_same_media(processor) or not theirs.items() <= ours.items():
        raise ConfigError(
            f"{source.name} must have the policy's route and tokenizer, and take images of the "
            "same size for as many tokens."
        )
    return source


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
        self._runtime = runtime

    def load(self, weights: WeightLoader) -> None:
        source = _other_model(self._setup, self._options)
        self._second = SecondModel(source, self._runtime, self._policy)

    def restore(self, stored: StoredTensors) -> bool:
        return False

    @contextmanager
    def in_place_of(self, chunks: Sequence[Any]) -> Iterator[Sequence[Any]]:
        yield self._second.model.chunks

    def _reference_batch(self, batch: DeviceBatch) -> DeviceBatch:
        return self._second.view(batch, {"log_probs"})
