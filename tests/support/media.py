"""Media files with chosen metadata, and a library to read them through."""

import io
import struct
import zlib
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
from PIL import Image

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.media.processor import MediaProcessor
from tests.support.samples import GOLDEN

INPUTS = GOLDEN / "inputs"
RED = (200, 40, 40)
# The XYZ of red, green and blue under D50, as ICC profiles hold them.
SRGB = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
_D50 = (0.9642, 1.0, 0.8249)


class Unresized(MediaProcessor):
    """Takes every kind of media at its own size."""

    kinds = ("image", "video", "audio")
    needs_size = True

    def encoder_input(self, item):
        return item

    def preprocess(self, item, decoded):
        return np.asarray(decoded)


def library(folder=".", needs_size=True, **options):
    data, processor = replace(DataConfig(), image_folder=str(folder), **options), Unresized()
    processor.needs_size = needs_size
    return MediaLibrary(data, processor, data, Path())


def loaded(kind, reference, folder=".", **options):
    """The decoded item. It must have the size that an index would hold."""
    media = library(folder, **options)
    item = media.describe(kind, reference)
    content = media.load(item)
    if kind == "audio":
        assert len(content) == item.audio_samples
        return content
    assert content.shape == (item.frames, item.height, item.width, 3)
    return content[0] if kind == "image" else content


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def marked():
    """A white picture of 96x48 with a red square at the upper left."""
    image = Image.new("RGB", (96, 48), "white")
    image.paste(RED, (0, 0, 24, 24))
    return image


def exif(*entries):
    """EXIF data from (tag, type, count, four bytes of value), unchecked."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + table + bytes(4)


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def grey_tiff(pixels, width, height, bits, order="<", tags=None):
    """An uncompressed TIFF. `tags` adds or replaces tags that hold one 16-bit number."""
    values = {256: width, 257: height, 258: bits, 259: 1, 262: 1, 273: 8, 278: height}
    values |= {279: len(pixels)} | (tags or {})
    table = b"".join(struct.pack(f"{order}HHIH2x", t, 3, 1, v) for t, v in sorted(values.items()))
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(pixels))
    return head + pixels + struct.pack(f"{order}H", len(values)) + table + bytes(4)


def icc_profile(gamma, primaries=None):
    """A display profile with one gamma: RGB if it has primaries, and otherwise grey."""
    curve = b"curv" + struct.pack(">IIH2x", 0, 1, round(gamma * 256))
    tags = {b"wtpt": b"XYZ " + bytes(4) + _fixed(_D50)}
    for channel, colour in zip((b"r", b"g", b"b"), primaries or (), strict=False):
        tags |= {channel + b"XYZ": b"XYZ " + bytes(4) + _fixed(colour), channel + b"TRC": curve}
    if not primaries:
        tags[b"kTRC"] = curve
    return _profile(b"mntr", b"RGB " if primaries else b"GRAY", b"XYZ ", tags)


def cmyk_profile():
    """A printer's profile in which any coloured ink gives a neutral grey of L* = 50."""
    ramp, matrix = bytes(range(256)), _fixed(np.eye(3).ravel())
    head = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + matrix
    lightness = [255, 0] + [128, 0] * 7  # without and with black, for each mix of the others
    table = head + 4 * ramp + b"".join(bytes([one, 128, 128]) for one in lightness) + 3 * ramp
    return _profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table})


def _fixed(numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def _profile(device, space, connection, tags):
    offset, table = 132 + 12 * len(tags), struct.pack(">I", len(tags))
    for name, data in tags.items():
        table += name + struct.pack(">II", offset, len(data))
        offset += len(data)
    head = struct.pack(">III", offset, 0, 0x02100000) + device + space + connection + bytes(12)
    head = (head + b"acsp" + bytes(28) + _fixed(_D50)).ljust(128, b"\0")
    return head + table + b"".join(tags.values())


def write_sound(path, samples, rate, codec):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples.astype(np.float32)[None], "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return Path(path)
