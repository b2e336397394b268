"""Fill a model: from a checkpoint where that has the weight, else from the weight's origin."""

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.engine.tensor_files import StoredTensors
from nemo_mm.errors import WeightsError
from nemo_mm.files import cache_folder
from nemo_mm.models.assembly import Model
from nemo_mm.models.parameter_names import part_of
from nemo_mm.weights.checkpoint import Checkpoint
from nemo_mm.weights.origins import Origins


def load_weights(
    model: Model, settings: ModelConfig, checkpoint: Checkpoint | None, cache_dir: str | None
) -> dict[str, str]:
    """Returns the digest of each frozen part that this rank read from a pretrained model."""
    origins = Origins(model.architecture, settings)
    referred = checkpoint.manifest["referred"] if checkpoint else {}
    stored, digests = [], {}
    for parameter, placement in model.placements.items():
        part, source = part_of(placement.key), origins.source(placement.key)
        if checkpoint and not (source and part in referred):
            stored += placement.shards(parameter)
            continue
        if source and not parameter.requires_grad and part not in digests:
            digests[part] = source.digest(cache_folder(cache_dir))
            if checkpoint and digests[part] != referred[part]:
                raise WeightsError(
                    f"The weights in {source.name} are not those that {checkpoint.folder} was "
                    "trained with. It refers to them for its frozen parts; put the originals back."
                )
        for shard in placement.shards(parameter):
            origins.fill(shard)
    if checkpoint:
        StoredTensors(checkpoint.folder).fill(stored)
    return digests
