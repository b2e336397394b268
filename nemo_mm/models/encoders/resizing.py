"""Bring an image to the tower's size. It stays bytes; the device normalises it."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nemo_mm.config.model_spec import VisionSpec
from nemo_mm.data.media.processor import Box

Size = tuple[int, int]
"""A width and a height."""

_KEEP_SHORT, _KEEP_LONG = 224, 448  # NeVA's bounds, whatever the tower
_TORCH_MODES = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "bicubic"}
_MAX_STRETCH = 64  # beyond this ratio of sides, resizing all of a strip could fill the memory


@dataclass(frozen=True)
class Resizer:
    tower: VisionSpec
    min_pixels: int | None = None
    max_pixels: int | None = None
    library: str = "pillow"

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the height and width of the tower's input, for an image of this size."""
        if self.tower.aspect != "keep":
            return self.tower.image_size, self.tower.image_size
        width, height = self.limited_size(width, height)
        short, long = sorted((width, height))
        new_short = max(int(min(_KEEP_LONG / (long / short), _KEEP_SHORT)), self.tower.patch_dim)
        new_long = min(int(new_short * long / short), _KEEP_LONG)
        return (new_long, new_short) if height > width else (new_short, new_long)

    def limited_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the width and height, scaled to an area between `min_pixels` and `max_pixels`."""
        area = width * height
        wanted = min(max(area, self.min_pixels or 0), self.max_pixels or math.inf)
        scale = math.sqrt(wanted / area)
        return max(int(width * scale), 1), max(int(height * scale), 1)

    def visible_box(self, width: int, height: int) -> Box:
        """Return the rectangle of an image of this size that the tower's input shows."""
        box: Box = (0, 0, width, height)
        size = self.limited_size(width, height)
        if self.tower.aspect == "pad":
            square = (max(size), max(size))
            left, top = _centred(size, square)[:2]
            box = _part_of(box, size, (-left, -top, square[0] - left, square[1] - top))
            size = square
        if self.tower.aspect == "keep" or self.tower.short_side is None:
            return box
        if (shortened := _shortened_strip(size)) != size:
            box, size = _part_of(box, size, _centred(shortened, size)), shortened
        size = _with_short_side(size, self.tower.short_side)
        return _part_of(box, size, _centred((self.tower.image_size,) * 2, size))

    def geometry(self) -> list[object]:
        """Return the settings that `visible_box` depends on."""
        tower = self.tower
        return [tower.aspect, tower.image_size, tower.short_side, self.min_pixels, self.max_pixels]

    def __call__(self, image: Image.Image, height: int, width: int) -> NDArray[np.uint8]:
        """Return the resized image's pixels [height, width, 3]."""
        image = self._limited(image)
        if self.tower.aspect == "pad":
            image = self._pad(image)
        image = self.before_resizing(image)
        if self.tower.aspect == "keep" or self.tower.short_side is None:
            return self._resize(image, width, height)
        return self._resize_and_crop(image, self.tower.short_side)

    def tiles(self, image: Image.Image, columns: int, rows: int) -> NDArray[np.uint8]:
        """Return the image's tiles [tiles, side, side, 3]. An overview follows several."""
        image, side = self._limited(image), self.tower.image_size
        canvas = self._resize(image, columns * side, rows * side)
        tiles = canvas.reshape(rows, side, columns, side, 3).swapaxes(1, 2)
        overview = [self._resize(image, side, side)[None]] if columns * rows > 1 else []
        return np.concatenate([tiles.reshape(-1, side, side, 3), *overview])

    def _limited(self, image: Image.Image) -> Image.Image:
        limited = self.limited_size(*image.size)
        return image if limited == image.size else image.resize(limited)

    def before_resizing(self, image: Image.Image) -> Image.Image:
        """Do what a family's own processor does between padding and the final resize."""
        return image

    def _resize(self, image: Image.Image, width: int, height: int) -> NDArray[np.uint8]:
        mode = _TORCH_MODES.get(Image.Resampling(self.tower.resample))
        if self.library == "pillow" or mode is None:
            return np.asarray(image.resize((width, height), self.tower.resample))
        import torch

        pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
        resized = torch.nn.functional.interpolate(
            pixels, (height, width), mode=mode, antialias=True
        )
        return resized[0].permute(1, 2, 0).numpy()

    def _pad(self, image: Image.Image) -> Image.Image:
        if max(image.size) > _MAX_STRETCH * self.tower.image_size:
            image = image.reduce(max(image.size) // (8 * self.tower.image_size))
        side = max(image.size)
        square = Image.new("RGB", (side, side), tuple(int(255 * mean) for mean in self.tower.mean))
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square

    def _resize_and_crop(self, image: Image.Image, short_side: int) -> NDArray[np.uint8]:
        if (shortened := _shortened_strip(image.size)) != image.size:
            image = image.crop(_centred(shortened, image.size))
        size = _with_short_side(image.size, short_side)
        left, top, right, bottom = _centred((self.tower.image_size,) * 2, size)
        return self._resize(image, *size)[top:bottom, left:right]


def _shortened_strip(size: Size) -> Size:
    """Return how much of an image to keep before resizing, of which only the centre is used."""
    short = min(size)
    if max(size) <= _MAX_STRETCH * short:
        return size
    return min(size[0], 8 * short), min(size[1], 8 * short)


def _with_short_side(size: Size, side: int) -> Size:
    return int(side * size[0] / min(size)), int(side * size[1] / min(size))


def _centred(inner: Size, outer: Size) -> tuple[int, int, int, int]:
    left, top = (outer[0] - inner[0]) // 2, (outer[1] - inner[1]) // 2
    return left, top, left + inner[0], top + inner[1]


def _part_of(box: Box, size: Size, part: Box) -> Box:
    """Return `part` in the coordinates of `box`, given that `box` was resized to `size`."""
    left, top, right, bottom = box
    x, y = (right - left) / size[0], (bottom - top) / size[1]
    return left + x * part[0], top + y * part[1], left + x * part[2], top + y * part[3]
