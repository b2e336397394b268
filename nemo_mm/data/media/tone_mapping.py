"""Bring HDR and wide-gamut pixels to sRGB, by the code points (ITU-T H.273) that their file gives.

FFmpeg's scaler can do so only in its newest versions, and takes seconds to set up for each clip.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_PQ, _HLG = 16, 18
_BT2020, _DISPLAY_P3, _UNSPECIFIED = 9, 12, 2
_TO_SRGB_PRIMARIES = {
    _BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    _DISPLAY_P3: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0982]],
}
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_WHITE_NITS, _PQ_PEAK_NITS, _HLG_PEAK_NITS, _HLG_GAMMA = 203, 10_000, 1000, 1.2
_KNEE = 0.6  # light below this share of white is kept, and all above it is compressed
_TOP = 65535
_STRIP_ROWS = 32  # few enough to stay in the processor's cache

Light = NDArray[np.float32]
"""Linear light [rows, width, 3], in which diffuse white is 1."""


class ColourSpace(NamedTuple):
    primaries: int = _UNSPECIFIED
    transfer: int = _UNSPECIFIED

    @classmethod
    def of_stream(cls, stream: Any) -> "ColourSpace":
        return cls(stream.codec_context.color_primaries, stream.codec_context.color_trc)

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    @property
    def needs_mapping(self) -> bool:
        return self.is_hdr or self.primaries in _TO_SRGB_PRIMARIES


def to_srgb(signal: NDArray[np.uint16], space: ColourSpace) -> Image.Image:
    """Map 16-bit RGB [height, width, 3] to an sRGB image."""
    tops = range(0, len(signal), _STRIP_ROWS)
    strips = [_map(signal[top : top + _STRIP_ROWS], space) for top in tops]
    return Image.fromarray(np.concatenate(strips))


def _map(signal: NDArray[np.uint16], space: ColourSpace) -> NDArray[np.uint8]:
    light = _linear_table(space.transfer).take(signal)
    if space.transfer == _HLG:  # it holds the scene's light, which a display shows with a gamma
        gain = (light @ _LUMINANCE) ** (_HLG_GAMMA - 1) * (_HLG_PEAK_NITS / _WHITE_NITS)
        light *= gain[..., None]
    primaries = _BT2020 if space.primaries == _UNSPECIFIED else space.primaries
    if primaries in _TO_SRGB_PRIMARIES:
        light = light @ np.array(_TO_SRGB_PRIMARIES[primaries], np.float32).T
    if space.is_hdr:
        light = _compress_highlights(light)
    return _srgb_table().take((light.clip(0, 1) * _TOP).astype(np.uint16))


def _compress_highlights(light: Light) -> Light:
    """Bend the brightest channel towards 1. The others follow it, which keeps the hue."""
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), light[..., 2]).clip(_KNEE)
    excess, room = peak - _KNEE, 1 - _KNEE
    return light * ((_KNEE + room * excess / (excess + room)) / peak)[..., None]


@cache
def _linear_table(transfer: int) -> NDArray[np.float32]:
    """Return the light of each 16-bit value. The HDR curves are those of ITU-R BT.2100."""
    signal = np.linspace(0, 1, _TOP + 1)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
        light = ratio ** (1 / 0.1593017578125) * (_PQ_PEAK_NITS / _WHITE_NITS)
    elif transfer == _HLG:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
    else:  # all other video is taken as sRGB, so greys stay as they are
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return light.astype(np.float32)


@cache
def _srgb_table() -> NDArray[np.uint8]:
    light = np.linspace(0, 1, _TOP + 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (255 * signal).round().astype(np.uint8)
