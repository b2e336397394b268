"""Turn an image of any mode, depth and colour space into 8-bit sRGB over white."""

import numpy as np
from PIL import Image

from nemo_mm.data.media import bit_depth, profiles, tone_mapping
from nemo_mm.data.media.tone_mapping import ColourSpace

_UNSTATED = ColourSpace()


def to_srgb(image: Image.Image, space: ColourSpace = _UNSTATED) -> Image.Image:
    """Convert an image by its ICC profile, or by `space` if its file states one instead."""
    if bit_depth.is_deep(image):
        return _from_code_points(_from_deep_grey(image), space)
    if not image.has_transparency_data:
        return _from_code_points(_from_profile(image, image), space)
    pixels = image.convert("RGBA")
    shown = _from_code_points(_from_profile(pixels, image), space).convert("RGBA")
    shown.putalpha(pixels.getchannel("A"))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), shown).convert("RGB")


def is_corrected(image: Image.Image, space: ColourSpace = _UNSTATED) -> bool:
    """Return whether `to_srgb` goes by more than the image's mode, or a CMYK image's profile."""
    if space.needs_mapping or (image.mode != "CMYK" and profiles.transform_of(image)):
        return True
    return bit_depth.is_deep(image) and bit_depth.has_own_scale(image)


def _from_profile(pixels: Image.Image, original: Image.Image) -> Image.Image:
    transform = profiles.transform_of(original)
    if transform is None:
        return _in_mode(pixels, "RGB")
    pixels = _in_mode(pixels, transform.input_mode)
    if pixels.mode == "L":
        return pixels.point(profiles.grey_curve(transform)).convert("RGB")
    return transform.apply(pixels)


def _from_deep_grey(image: Image.Image) -> Image.Image:
    levels = bit_depth.levels(image)
    if transform := profiles.transform_of(image):  # before rounding, which would cost the shadows
        levels = np.interp(levels, range(256), profiles.grey_curve(transform)).astype(np.float32)
    return Image.fromarray(levels.round().astype(np.uint8)).convert("RGB")


def _from_code_points(image: Image.Image, space: ColourSpace) -> Image.Image:
    if not space.needs_mapping:
        return image
    return tone_mapping.to_srgb(np.asarray(image).astype(np.uint16) * np.uint16(257), space)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)
