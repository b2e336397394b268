"""Read animated WebP, PNG and AVIF as video. FFmpeg would refuse them, or give only a still."""

from collections.abc import Collection, Iterator
from itertools import accumulate, islice
from typing import Any, BinaryIO

from PIL import Image

from nemo_mm.data.media import image_files, images
from nemo_mm.data.media.containers import Deadline
from nemo_mm.data.media.timeline import Timeline, check_frames

# Browsers show a frame that claims to be this brief for the usual time, as they do in a GIF.
_BRIEFEST_MILLISECONDS, _USUAL_MILLISECONDS = 10, 100


def is_animation(file: BinaryIO) -> bool:
    return image_files.has_format(file, ("WEBP", "PNG", "AVIF"))


def probe(file: BinaryIO, name: str) -> Timeline:
    with image_files.opened(file, name) as image:
        durations = [_milliseconds(frame) for frame in _frames(image, name)]
    *stamps, end = accumulate(durations, initial=0)
    return Timeline(stamps, [], len(stamps), end / 1000, 1 / 1000)


def decode(file: BinaryIO, name: str, indices: Collection[int]) -> dict[int, Image.Image]:
    with image_files.opened(file, name) as image:
        frames = enumerate(islice(_frames(image, name), max(indices) + 1))
        return {at: images.as_shown(frame, file).copy() for at, frame in frames if at in indices}


def _frames(image: Any, name: str) -> Iterator[Image.Image]:
    """Yield the same image at each of its frames. A frame is drawn over those before it."""
    deadline = Deadline(name)
    check_frames(image.n_frames, name)
    # A PNG may begin with a still for viewers that cannot play it.
    for index in range(1 if image.info.get("default_image") else 0, image.n_frames):
        deadline.remaining()
        image.seek(index)
        image.load()
        yield image


def _milliseconds(frame: Image.Image) -> int:
    duration = round(frame.info.get("duration", 0))
    return duration if duration > _BRIEFEST_MILLISECONDS else _USUAL_MILLISECONDS
