"""A micro-batch's media become one list of features, in the order that the collator counted."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nemo_mm.config.architecture import Architecture
from nemo_mm.data.media_tokens import features_per_frame
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.models.projectors import Projector, merge_patches
from nemo_mm.models.towers import Tower


class MediaEncoder(nn.Module):
    def __init__(self, architecture: Architecture, device: torch.device, recompute: bool) -> None:
        super().__init__()
        assert architecture.tower is not None
        self._architecture = architecture
        self.tower = Tower(architecture.tower, device, recompute)
        widths = (architecture.tower.hidden_size, architecture.decoder.hidden_size)
        self.projector = Projector(architecture.projector, *widths)

    def forward(self, batch: DeviceBatch) -> Tensor:
        """[features, width]. Every trained parameter takes part, even without a picture.

        Overlapped reduction needs each rank to finish the same gradients in the same order.
        """
        pixels = batch.host.pixels
        if not pixels and any(parameter.requires_grad for parameter in self.tower.parameters()):
            pixels = [np.zeros((1, *self.tower.shape.crop_size, 3), np.uint8)]
        if not pixels:
            weight = self.tower.embeddings.patch_embedding.weight
            return self.projector(weight.new_zeros(0, self.projector.input_width))
        return self.projector(torch.cat(self._encode(pixels, batch)))

    def _encode(self, pixels: list[NDArray[Any]], batch: DeviceBatch) -> list[Tensor]:
        """Frames of one size pass the tower together."""
        groups = defaultdict(list)
        for at, frames in enumerate(pixels):
            groups[frames.shape[1:3], frames.dtype].append(at)
        features: dict[int, Tensor] = {}
        for ((height, width), _), members in groups.items():
            hidden = self.tower(batch.put(np.concatenate([pixels[at] for at in members])))
            hidden = merge_patches(
                hidden, height // self.tower.shape.patch_dim, self._architecture.projector
            )
            expected = features_per_frame(self._architecture, height, width)
            assert hidden.shape[1] == expected, f"{hidden.shape[1]} features for {expected} slots"
            parts = hidden.flatten(0, 1).split([len(pixels[at]) * expected for at in members])
            features.update(zip(members, parts, strict=True))
        return [features[at] for at in range(len(pixels))]
