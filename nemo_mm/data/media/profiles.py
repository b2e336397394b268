"""Build the transform from an image's ICC profile to sRGB, once for each profile."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# The many sRGB profiles differ by their rounding, and some by their black point. Applying one would
# cost time and only add noise. These are mean differences, in levels out of 255.
_ROUNDING, _VARIANT_OF_SRGB = 1.0, 12.0
_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def transform_of(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """Return None if the image is sRGB already, or if its profile is broken or does not fit it."""
    profile = image.info.get("icc_profile")
    if not profile or not isinstance(profile, bytes):
        return None
    if image.mode in ("CMYK", "LAB"):
        return _transform(profile, image.mode)
    is_grey = Image.getmodebase(image.mode) == "L" and image.mode != "PA"
    return _transform(profile, "L" if is_grey else "RGB")


@lru_cache(maxsize=32)
def _transform(content: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
        if _MODES.get(profile.profile.xcolor_space) != mode:
            return None
        # Little CMS's shortcut for grey is coarse in the shadows, and only 256 values are needed.
        flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
        screen = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(profile, screen, mode, "RGB", flags=flags)
        is_named_srgb = "srgb" in (profile.profile.profile_description or "").lower()
    except (ImageCms.PyCMSError, OSError, ValueError):  # a viewer ignores a broken profile too
        return None
    if mode == "CMYK":
        return transform
    tolerance = _VARIANT_OF_SRGB if is_named_srgb else _ROUNDING
    return transform if _mean_change(transform, mode) > tolerance else None


def grey_curve(transform: ImageCms.ImageCmsTransform) -> list[int]:
    """Return the sRGB level of each of the 256 levels of a grey image."""
    return np.asarray(transform.apply(_chart("L")))[0, :, 1].tolist()


def _mean_change(transform: ImageCms.ImageCmsTransform, mode: str) -> float:
    chart = _chart(mode)
    before = np.asarray(chart.convert("RGB"), np.int16)
    return float(np.abs(np.asarray(transform.apply(chart)) - before).mean())


def _chart(mode: str) -> Image.Image:
    if mode == "L":
        return Image.fromarray(np.arange(256, dtype=np.uint8)[None])
    levels = np.arange(0, 256, 17, dtype=np.uint8)
    return Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3))
