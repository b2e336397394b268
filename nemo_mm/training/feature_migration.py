"""Read the features that runs of checkpoint format 1 or 2 cached, under the keys of those runs."""

from dataclasses import asdict, replace
from typing import Any

import torch
from numpy.typing import NDArray

from nemo_mm.config.model_spec import VisionSpec
from nemo_mm.data.batches.loader import FormerFeatures
from nemo_mm.data.media.feature_cache import FeatureCache
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.sample import MediaItem
from nemo_mm.models.family import family_of
from nemo_mm.training.reference_migration import format_2_media_name, spelt
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.code_identity import code_identity
from nemo_mm.utils.files import fingerprint


def format_2_tower(weights_identity: Any, tower: VisionSpec) -> str:
    """Return what identified a frozen tower in those formats."""
    return fingerprint([weights_identity, _spelt_tower(replace(tower, aspect=""))])


def format_2_features(setup: TrainSetup, tower: str, dtype: torch.dtype) -> FormerFeatures | None:
    """Return a function that finds an item's features, if the cache has any of this tower.

    It finds none for an item that is now read differently, since that changes the item's stamps.
    """
    spec, data = setup.spec, setup.config.model.data
    cache = FeatureCache(setup.cache, fingerprint([tower, dtype]), limit_bytes=0, writers=1)
    # Those keys did not cover a plugin's code or settings.
    if not spec.tower or spec.extra or code_identity(type(family_of(spec))) or cache.is_empty:
        return None
    if spec.published:  # those runs had no published processors
        return None
    shape = _spelt_tower(spec.tower)

    def find(item: MediaItem, library: MediaLibrary) -> NDArray[Any] | None:
        return cache.get(format_2_media_name(item, library, data, shape))

    return find


def _spelt_tower(tower: VisionSpec) -> str:
    return spelt("TowerShape", {field: repr(value) for field, value in asdict(tower).items()})
