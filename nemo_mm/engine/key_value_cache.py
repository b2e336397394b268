"""What generation remembers between its steps."""

import torch
from torch import Tensor


class KeyValueCache:
    """The keys and values of all rows so far, per layer. A batch's `kv_indices` point into them."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if earlier := self._layers.get(layer):
            key = torch.cat([earlier[0], key])
            value = torch.cat([earlier[1], value])
        self._layers[layer] = key, value
        return key, value
