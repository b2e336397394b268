"""Scale greyscale of more than 8 bits. Pillow clips it at 255, which turns a 16-bit scan white."""

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

_Tag = ExifTags.Base
_SIGNED, _WHITE_IS_ZERO = (2,), 0
_FULL_SCALES = tuple(2**bits - 1 for bits in range(9, 16))


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def levels(image: Image.Image) -> NDArray[np.float32]:
    """Return a deep image's pixels as levels from 0 to 255, with white for the transparent ones."""
    values = _values(image)
    peak, declared = float(values.max()), _declared_white(image)
    white = declared if declared and peak <= declared else _usual_white(image, peak)
    if _is_inverted(image):
        values = white - values.clip(0)
    if isinstance(transparent := image.info.get("transparency"), int):
        values = np.where(values == transparent, white, values)
    return values.clip(0) * (255 / white)


def has_own_scale(image: Image.Image) -> bool:
    """Return whether the header gives another black or white than the mode and pixels suggest."""
    if _is_inverted(image):
        return True
    if (declared := _declared_white(image)) is None:
        return False
    peak = float(_values(image).max())
    return peak <= declared != _usual_white(image, peak)


def _values(image: Image.Image) -> NDArray[np.float32]:
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", None)
    if image.mode == "I" and tags and tags.get(_Tag.SampleFormat) != _SIGNED:
        values = values.view(np.uint32)  # Pillow has only a signed mode for 32 bits
    return np.nan_to_num(values.astype(np.float32))


def _usual_white(image: Image.Image, peak: float) -> float:
    """Return the mode's white. Floats and 32-bit integers have none, so their peak decides."""
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    return next((limit for limit in ranges if peak <= limit), peak)


def _declared_white(image: Image.Image) -> int | None:
    """Return the white that the header states, where the mode does not imply it."""
    if image.mode == "F":
        return None
    if image.format != "TIFF":  # Pillow stretches the other formats to 16 bits
        return 65535 if image.mode == "I" else None
    tags = image.tag_v2  # type: ignore[attr-defined]
    # Cameras of 10 to 14 bits store 16 and give their full scale here. Other values are statistics.
    stated = tags.get(_Tag.MaxSampleValue)
    if isinstance(stated, tuple) and len(stated) == 1 and stated[0] in _FULL_SCALES:
        return stated[0]
    bits = tags[_Tag.BitsPerSample][0] - (tags.get(_Tag.SampleFormat) == _SIGNED)
    return 2**bits - 1 if bits < 16 else None


def _is_inverted(image: Image.Image) -> bool:
    """Return whether zero is white. Pillow heeds that only up to 8 bits."""
    return getattr(image, "tag_v2", {}).get(_Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
