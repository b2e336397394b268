"""Fill one rank's share of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from torch import Tensor

from nemo_mm.config.architecture import part_of
from nemo_mm.engine.shards import Placement, Shard
from nemo_mm.weights.origins import Weights, reference_name


@dataclass
class Referred:
    """The frozen weights that a checkpoint leaves out, and the digests of their origins."""

    keys: set[str] = field(default_factory=set)
    digests: dict[str, str] = field(default_factory=dict)


def load_weights(placements: Mapping[Tensor, Placement], weights: Weights) -> Referred:
    from_checkpoint, others = list[Shard](), list[Shard]()
    referred = Referred()
    digest = cache(lambda reader: reader.digest())
    for parameter, placement in placements.items():
        key, shards = placement.key, placement.shards(parameter)
        if weights.stored and (parameter.requires_grad or weights.is_stored(key)):
            from_checkpoint += shards
            continue
        others += shards
        if (
            not parameter.requires_grad
            and (reader := weights.reader(key))
            and reader.origin.is_lasting
        ):
            referred.keys.update(band.key for band in placement.bands)
            referred.digests[reference_name(reader.origin, part_of(key))] = digest(reader)
    weights.fill(others)
    if weights.stored:
        weights.stored.fill(from_checkpoint)
    return referred
