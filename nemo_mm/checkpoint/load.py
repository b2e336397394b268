"""Load the weights of one rank's share of a model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from torch import Tensor

from nemo_mm.checkpoint.weights import WeightLoader, reference_name
from nemo_mm.config.model_spec import part_of
from nemo_mm.engine.quantized_weight import QuantizedShard, QuantizedWeight
from nemo_mm.engine.shards import Placement, Shard


@dataclass
class OmittedWeights:
    """A checkpoint leaves out these frozen weights, and records their weight sources' digests."""

    keys: set[str] = field(default_factory=set)
    digests: dict[str, str] = field(default_factory=dict)


def load_weights(placements: Mapping[Tensor, Placement], weights: WeightLoader) -> OmittedWeights:
    """Fill the parameters, and return the frozen weights that checkpoints may leave out."""
    from_checkpoint, others, quantized = list[Shard](), list[Shard](), list[QuantizedShard]()
    omitted = OmittedWeights()
    digest = cache(lambda reader: reader.digest())
    for parameter, placement in placements.items():
        key = placement.key
        if isinstance(parameter, QuantizedWeight):
            quantized += parameter.quantized_shards(placement)
        elif weights.stored and (parameter.requires_grad or weights.is_stored(key)):
            from_checkpoint += placement.shards(parameter)
        else:
            others += placement.shards(parameter)
        if (
            not parameter.requires_grad
            and (reader := weights.reader(key))
            and reader.origin.is_persistent
        ):
            omitted.keys.update(row_range.key for row_range in placement.row_ranges)
            omitted.digests[reference_name(reader.origin, part_of(key))] = digest(reader)
    weights.fill(others)
    weights.fill_quantized(quantized)
    if weights.stored:
        weights.stored.fill(from_checkpoint)
    return omitted
