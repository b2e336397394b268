"""Identify all that a frozen tower's output depends on, apart from the media item."""

from dataclasses import replace

import torch

from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.checkpoint.weights import WeightLoader
from nemo_mm.data.index.code_key import media_code_key
from nemo_mm.models.family import family_of
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.code_identity import code_identity
from nemo_mm.utils.files import fingerprint


def tower_identity(setup: TrainSetup, saved: Checkpoint | None) -> str | None:
    """Identify the tower's weights and shape, if its output is to be cached.

    A checkpoint keeps the answer, since the run that the weights came from may be gone.
    """
    if not (setup.config.model.data.feature_cache_gib and setup.spec.tower):
        return None
    if saved and saved.manifest["tower"]:
        return saved.manifest["tower"]
    weights = WeightLoader(setup.spec, (saved or setup).config.model, setup.cache)
    return fingerprint([weights.identity({"tower"}), replace(setup.spec.tower, aspect="")])


def feature_key(setup: TrainSetup, dtype: torch.dtype, tower: str) -> str:
    spec = setup.spec
    # A published tower is built from its `config.json`, and some families pool before the cache.
    shape = [spec.published and spec.published.config, spec.projector.merged_side, spec.extra]
    family = type(family_of(spec))
    code = [code_identity(family), media_code_key(type(setup.processor.media), family)]
    return fingerprint([tower, dtype, shape, code])
