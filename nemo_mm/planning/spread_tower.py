"""Decide whether a frozen tower's work is spread over all pipeline stages."""

from dataclasses import replace

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.batches.stats import BatchStats
from nemo_mm.engine.parallel_dims import ParallelDims
from nemo_mm.errors import ConfigError
from nemo_mm.models.flops import FlopsModel
from nemo_mm.objectives.base import make_objective


def with_spread_tower(
    dims: ParallelDims, model: ModelConfig, spec: ModelSpec, flops: FlopsModel, typical: BatchStats
) -> ParallelDims:
    """Resolve `model.spread_tower` for samples like `typical`."""
    if not (model.spread_tower and spec.tower and dims.pp > 1):
        return dims
    obstacle = _obstacle(model, spec)
    if model.spread_tower != "auto" and obstacle:
        raise ConfigError(f"model.spread_tower=true {obstacle}. Set it to auto.")
    # Moving layers off the first stage makes up for a lighter tower, with no copies of it. Layers
    # that the user has placed are taken to do so.
    pays = flops.per_frame * typical.frames > flops.of_one_layer(typical)
    is_wanted = model.spread_tower != "auto" or (pays and not model.pipeline_layers)
    return replace(dims, spreads_tower=is_wanted and not obstacle)


def _obstacle(model: ModelConfig, spec: ModelSpec) -> str | None:
    if spec.tower_changes(model):
        return "needs model.mm_cfg.vision_encoder.freeze=true, and no adapters on the tower"
    if model.data.feature_cache_gib:
        return "cannot go with model.data.feature_cache_gib, which spares the tower's work instead"
    if make_objective(model).rollout:
        return "cannot go with sampled completions, which run the tower before the step's passes"
    objective = make_objective(model)
    if objective.teacher:
        return "cannot go with a teacher, whose own tower needs the pixels"
    if objective.reference and objective.reference.model:
        return "cannot go with another model as the reference, whose own tower needs the pixels"
    return None
