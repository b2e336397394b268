"""A frozen model beside the policy, such as a reference, a teacher or a reward model.

It lies on the same ranks under the same layout, with its own split of layers over the stages.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from nemo_mm.checkpoint.load import load_weights
from nemo_mm.checkpoint.second_spec import check_shared_layout, resolve_second_model
from nemo_mm.checkpoint.weights import WeightLoader
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec, Vocabulary, part_of
from nemo_mm.data.processor import Processor
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.engine.pipeline import run_forward
from nemo_mm.engine.runtime import Runtime
from nemo_mm.errors import ConfigError
from nemo_mm.models.build import LocalModel, build_model
from nemo_mm.models.flops import FlopsModel
from nemo_mm.models.processing import build_processor
from nemo_mm.training.setup import TrainSetup, typical_sample
from nemo_mm.utils.files import changed_fields, fingerprint

T = TypeVar("T")


@dataclass(frozen=True)
class SecondModelSource:
    """What a setting names, resolved and checked against the layout. No weight is read yet."""

    setup: TrainSetup
    key: str
    """The setting that names the model, for messages."""
    settings: ModelConfig
    spec: ModelSpec

    @classmethod
    def resolve(
        cls, setup: TrainSetup, key: str, location: str, **overrides: Any
    ) -> "SecondModelSource":
        """Resolve a model that is named as in `model.restore_from_path`.

        `overrides` are fields of its `ModelConfig`, such as a reward model's `objective`.
        """
        settings = replace(setup.config.model.for_second_model(location), **overrides)
        source = cls(setup, key, settings, resolve_second_model(settings, key))
        check_shared_layout(source.name, source.spec, setup.dims)
        return source

    @property
    def name(self) -> str:
        return f"{self.key}={self.settings.restore_from_path}"

    def weights(self) -> WeightLoader:
        return WeightLoader(self.spec, self.settings, self.setup.cache)

    def identity(self) -> str:
        """Return a hash of the weights and the shape, which stays the same if the files move."""
        return fingerprint([self.weights().identity(), changed_fields(self.spec.without_sources())])

    def processor(self) -> Processor:
        """Build the model's own processor, with the policy's settings for the tokenizer."""
        tokenizer = self.setup.config.model.tokenizer
        return build_processor(replace(self.settings, tokenizer=tokenizer), self.spec)

    def takes_same_media(self, processor: Processor) -> bool:
        """Return whether the policy's pixels and placeholders suit this model's `processor`."""
        is_same_route = type(processor) is type(self.setup.processor)
        return is_same_route and _media_inputs(self.spec) == _media_inputs(self.setup.spec)


class SecondModel:
    """This rank's share of the model, with its weights. All ranks call its methods together."""

    def __init__(
        self,
        source: SecondModelSource,
        runtime: Runtime,
        policy: LocalModel | None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """Build and load it. By default it has a vocab row for each of the policy's tokens.

        Without `policy`, it is to run micro-batches that its own processor has made.
        """
        setup, spec = source.setup, source.spec
        if vocabulary is None:
            size = max(setup.vocabulary.size, spec.decoder.vocab_size)
            vocabulary = replace(setup.vocabulary, size=size, trained_ids=())
        flops = FlopsModel.of(spec, source.settings, vocabulary.size)
        layers = flops.balance(setup.dims, typical_sample(setup.data.corpus))
        media = (setup.processor if policy else source.processor()).media
        self.model = build_model(spec, vocabulary, source.settings, layers, runtime, media)
        for chunk in self.model.chunks:
            chunk.requires_grad_(False)
        load_weights(self.model.placements, source.weights())
        self.model.check_loaded()
        self._shares_tower = False
        if policy is None:
            return
        is_frozen = not setup.spec.tower_changes(setup.config.model)
        self._shares_tower = is_frozen and _have_same_tower(policy, self.model)
        if self._shares_tower:  # one copy is enough
            own = _tower_weights(policy)
            for key, weight in _tower_weights(self.model).items():
                weight.data = own[key].data
        is_cached = setup.config.model.data.feature_cache_gib and _tower_weights(self.model)
        if is_cached and not self._shares_tower:
            raise ConfigError(
                f"{source.name} has a vision tower of its own, which needs the pixels and not the "
                "policy's cached features. Remove model.data.feature_cache_gib."
            )

    def view(self, batch: DeviceBatch, outputs: Collection[str]) -> DeviceBatch:
        """Return one of the policy's micro-batches for this model to run.

        If both have the same frozen tower, it runs for only one of them.
        """
        tower_output = batch.tower_output if self._shares_tower else None
        return replace(batch, outputs=frozenset(outputs), aux_losses={}, tower_output=tower_output)

    def forward(
        self,
        batches: Sequence[DeviceBatch],
        outputs: Collection[str],
        read: Callable[[HeadOutput, DeviceBatch], T],
    ) -> list[T]:
        """Run the micro-batches. The last stage returns what `read` makes of each output."""
        views = [self.view(batch, outputs) for batch in batches]
        return run_forward(self.model.chunks, views, read)


def _media_inputs(spec: ModelSpec) -> list[Any]:
    tower, audio = spec.tower, spec.audio
    return [
        tower and [tower.image_size, tower.patch_dim, tower.keeps_class_token],
        spec.projector.merged_side,
        audio and [audio.window_seconds, audio.stack],
        spec.lita,
        # Features overwrite the other marks, so their names do not matter.
        spec.marks.keeps_ends and [spec.marks.start, spec.marks.end],
        (spec.published and spec.published.processor) or None,
    ]


def _tower_weights(model: LocalModel) -> dict[str, Tensor]:
    return {
        placement.key: weight
        for weight, placement in model.placements.items()
        if part_of(placement.key) == "tower"
    }


def _have_same_tower(one: LocalModel, other: LocalModel) -> bool:
    """Compare the values, since a trained run holds the same tower under another origin."""

    def shape(spec: ModelSpec) -> list[Any]:
        published = spec.published and spec.published.config.get("vision_config")
        # The policy has made the pixels, and an export leaves out the layers that never run.
        tower = spec.tower and replace(spec.tower, aspect="", num_layers=0)
        return [spec.family, tower, spec.projector.merged_side, spec.extra, published]

    ours, theirs = _tower_weights(one), _tower_weights(other)
    return (
        shape(one.spec) == shape(other.spec)
        and ours.keys() == theirs.keys()
        and all(torch.equal(weight, theirs[key]) for key, weight in ours.items())
    )
