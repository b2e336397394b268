"""The KV cache that generation keeps between its steps."""

import torch
from torch import Tensor


class KeyValueCache:
    """It holds each layer's keys and values of all tokens so far, which `kv_indices` index."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.states: dict[int, dict[int, tuple[Tensor, Tensor]]] = {}
        """For each delta net, and each sequence by its first token's index: the convolution's last
        inputs, and the state."""

    def extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Append the new tokens' keys and values, and return those of all tokens so far."""
        if earlier := self._layers.get(layer):
            key = torch.cat([earlier[0], key])
            value = torch.cat([earlier[1], value])
        self._layers[layer] = key, value
        return key, value
