"""Leave a processor's last, elementwise steps to the device, so that pixels travel as bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

WITHOUT_NORMALISING = {"do_rescale": False, "do_normalize": False}
"""The keywords with which a processor gives resized bytes."""


@dataclass(frozen=True)
class BytePixels:
    """Stands for a processor's `pixel_values` [patches, values], which NumPy can convert it to.

    As floats, a photo of 1,280 tokens would be 31 MB to send from a worker. Like this it is 4.
    """

    patches: NDArray[Any]
    """[patches, 3, frames, pixels of a patch]. A still image has its frame only once."""
    frames: int
    statistics: NDArray[np.float32]
    """[2, 3, 1, 1]: the mean and the deviation of each channel, on the scale of the bytes."""

    @classmethod
    def of(cls, values: NDArray[Any], part: Any, is_still: bool) -> "BytePixels":
        """Wrap what `part`, an image or a video processor, gave without normalising."""
        patches = values.reshape(len(values), 3, part.temporal_patch_size, -1)
        pair = (part.image_mean, part.image_std) if part.do_normalize else (0.0, 1.0)
        statistics = np.array([np.broadcast_to(value, 3) for value in pair], np.float32)
        return cls(
            np.ascontiguousarray(patches[:, :, :1]) if is_still else patches,
            part.temporal_patch_size,
            statistics[..., None, None] * (1 / part.rescale_factor if part.do_rescale else 1),
        )

    def normalised(self, put: Callable[[NDArray[Any]], Tensor], dtype: torch.dtype) -> Tensor:
        """Return [patches, values] on the device that `put` copies to."""
        mean, deviation = put(self.statistics)
        values = (put(self.patches) - mean).div_(deviation).to(dtype)
        return values.expand(-1, -1, self.frames, -1).flatten(1)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.normalised(torch.tensor, torch.float32).numpy(), dtype)
