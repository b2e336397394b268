"""Take frames from a clip as a player shows it. Counts in headers are never trusted."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from nemo_mm.data.media import animation, images, tone_mapping
from nemo_mm.data.media.containers import Deadline, opened
from nemo_mm.data.media.image_files import check_pixels, has_format
from nemo_mm.data.media.timeline import WHOLE, Timeline, TimeRange, check_frames
from nemo_mm.data.media.tone_mapping import ColourSpace
from nemo_mm.errors import DataError

MAX_SECONDS = 12 * 3600
_RUNS, _RUN_FRAMES, _RUN_FPS = 4, 6, 8
_ATTACHED_PICTURE = 0x400  # the disposition of an audio file's cover image
_T = Image.Transpose
# Signs of the display matrix's upper left corner -> what makes the frame upright.
_TURNS = {
    (0, 1, -1, 0): _T.ROTATE_270,
    (0, -1, 1, 0): _T.ROTATE_90,
    (-1, 0, 0, -1): _T.ROTATE_180,
    (-1, 0, 0, 1): _T.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): _T.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): _T.TRANSPOSE,
    (0, -1, -1, 0): _T.TRANSVERSE,
}


@dataclass(frozen=True, kw_only=True)
class FrameSampling:
    num_frames: int | None = None
    """The number of frames to take: -1 takes all, and None goes by `fps`."""
    fps: float = 2.0
    most_frames: int = 128
    single_frame: str | None = None
    reward_sampler: str | None = None

    @property
    def fixed_count(self) -> int | None:
        """Return the number of frames, if it is the same for every clip."""
        if self.single_frame:
            return 1
        if self.reward_sampler == "multi_pts":
            return _RUNS * _RUN_FRAMES
        return self.num_frames if self.num_frames != -1 else None

    def indices(self, total: int, seconds: float) -> list[int]:
        """Return which frames to take from a clip of `total` frames that lasts `seconds`."""
        if self.single_frame:
            return [{"first": 0, "middle": total // 2, "last": total - 1}[self.single_frame]]
        if self.reward_sampler == "multi_pts":
            return _runs(total, seconds)
        if self.reward_sampler and self.num_frames != -1:
            even = 2 * round(min(max(seconds * self.fps, 4), 768, total) / 2)
            return _rounded(total, self.num_frames or max(min(even, total - total % 2), 1))
        by_rate = min(total, self.most_frames, max(1, int(seconds * self.fps + 1e-6)))
        count = total if self.num_frames == -1 else self.num_frames or by_rate
        spread = np.linspace(0, total - 1, min(total, count)).astype(int).tolist()
        return spread + spread[-1:] * (count - len(spread))

    def within(self, timeline: Timeline, times: TimeRange, name: str) -> list[int]:
        """Return which frames to take, as if the part within `times` were the whole clip."""
        frames, seconds = timeline.cut(times, name)
        return [frames[at] for at in self.indices(len(frames), seconds)]


@dataclass(frozen=True, kw_only=True)
class ChosenFrames(FrameSampling):
    """Takes the frames that were chosen when the clip was indexed."""

    chosen: tuple[int, ...]

    def indices(self, total: int, seconds: float) -> list[int]:
        return [min(index, total - 1) for index in self.chosen]


def _rounded(total: int, count: int) -> list[int]:
    return np.linspace(0, total - 1, count).round().astype(int).tolist()


def _runs(total: int, seconds: float) -> list[int]:
    resampled = _rounded(total, max(int(seconds * _RUN_FPS + 1e-6), _RUN_FRAMES + 1))
    half = _RUN_FRAMES // 2
    centres = np.linspace(half, len(resampled) - half - 1, _RUNS).round().astype(int)
    return [index for centre in centres for index in resampled[centre - half : centre + half]]


def probe(file: BinaryIO, name: str) -> Timeline:
    """Return a video's timeline, by reading its packets without decoding them."""
    if animation.is_animation(file):
        return animation.probe(file, name)
    deadline, stamps, keys, total, ticks = Deadline(name), [], [], 0, 0
    with opened(file, name) as container:
        stream = _video_stream(container, name)
        for packet in container.demux(stream):
            deadline.remaining()
            if packet.is_keyframe and packet.pts is not None:
                keys.append(packet.pts)
            if packet.size and not packet.is_discard:  # a trimmed clip keeps frames it never shows
                total, ticks = total + 1, packet.duration or ticks
                stamps += [packet.pts] if packet.pts is not None else []
            check_frames(total, name)
        if not total:
            raise DataError(f"{name} has a video stream without frames")
        if len(set(stamps)) < total or container.format.name == "avi":  # AVI stamps decoding order
            return Timeline([], [], total, total / float(stream.guessed_rate or 25))
        seconds = float((max(stamps) - min(stamps) + ticks) * stream.time_base)
        return Timeline(sorted(stamps), sorted(keys), total, seconds, float(stream.time_base))


def decode(
    file: BinaryIO, name: str, sampling: FrameSampling, times: TimeRange = WHOLE
) -> list[Image.Image]:
    timeline = probe(file, name)
    indices = sampling.within(timeline, times, name)
    if animation.is_animation(file):
        decoded = animation.decode(file, name, set(indices))
    else:
        decoded = _by_stamp(file, name, timeline, indices) if timeline.stamps else {}
    if len(decoded) < len(set(indices)):  # packets and frames do not pair up: count real frames
        timeline = _recounted(file, name, timeline)
        indices = replace(sampling, num_frames=len(indices)).within(timeline, times, name)
        decoded = _by_count(file, name, set(indices))
    size = decoded[indices[0]].size  # a recorded call may change its size midway
    return [decoded[at] if decoded[at].size == size else decoded[at].resize(size) for at in indices]


def colour_is_corrected(file: BinaryIO, name: str) -> bool:
    if animation.is_animation(file):
        # FFmpeg gave an AVIF's still in the place of every frame.
        return has_format(file, ["AVIF"]) or images.colour_is_corrected(file, name)
    with opened(file, name) as container:
        return ColourSpace.of_stream(_video_stream(container, name)).needs_mapping


def _video_stream(container: Any, name: str) -> Any:
    moving = [s for s in container.streams.video if not int(s.disposition) & _ATTACHED_PICTURE]
    if not moving:
        raise DataError(f"{name} has no video stream")
    if (container.duration or 0) > MAX_SECONDS * 1e6:
        raise DataError(f"{name} is longer than the limit of {MAX_SECONDS // 3600} hours; cut it")
    stream = moving[0]
    if stream.codec_context is None:
        raise DataError(f"{name} uses a video codec that cannot be decoded; encode it as H.264")
    check_pixels(stream.codec_context.width, stream.codec_context.height, name)
    stream.codec_context.thread_count = 1  # the loader's workers are the parallelism
    return stream


def _all_frames(container: Any, stream: Any, name: str) -> Iterator[Any]:
    deadline = Deadline(name)
    for frame in container.decode(stream):
        deadline.remaining()
        yield frame


def _recounted(file: BinaryIO, name: str, timeline: Timeline) -> Timeline:
    with opened(file, name) as container:
        total = sum(1 for _ in _all_frames(container, _video_stream(container, name), name))
    if not total:
        raise DataError(f"{name} is damaged: none of its frames can be decoded")
    return timeline if total == timeline.total else Timeline([], [], total, timeline.seconds)


def _by_count(file: BinaryIO, name: str, indices: set[int]) -> dict[int, Image.Image]:
    with opened(file, name) as container:
        stream = _video_stream(container, name)
        frames = enumerate(_all_frames(container, stream, name))
        return {at: _as_shown(frame, stream, name) for at, frame in frames if at in indices}


def _by_stamp(
    file: BinaryIO, name: str, timeline: Timeline, indices: list[int]
) -> dict[int, Image.Image]:
    """Decode the wanted frames, each starting from the key frame before it."""
    deadline, decoded, reached = Deadline(name), {}, timeline.stamps[0]
    with opened(file, name) as container:
        stream = _video_stream(container, name)
        frames = container.decode(stream)
        for index in sorted(set(indices)):
            stamp = timeline.stamps[index]
            keys_before = bisect_right(timeline.key_stamps, stamp)
            if keys_before and timeline.key_stamps[keys_before - 1] > reached:
                container.seek(timeline.key_stamps[keys_before - 1], stream=stream)
                frames = container.decode(stream)
            frame = next(
                (f for f in frames if deadline.remaining() and (f.pts or 0) >= stamp), None
            )
            if frame is None or frame.pts != stamp:
                break
            decoded[index], reached = _as_shown(frame, stream, name), stamp
    return decoded


def _converted(frame: Any, pixel_format: str) -> Any:
    """Convert a frame without the converter that PyAV keeps.

    That one has threads, and a worker that is forked after its first use would wait for them.
    """
    from av.video.reformatter import VideoReformatter

    has_threads = "threads" in (VideoReformatter.reformat.__doc__ or "")  # not in older versions
    options: dict[str, Any] = {"threads": 1} if has_threads else {}
    return VideoReformatter().reformat(frame, format=pixel_format, **options)


def _as_shown(frame: Any, stream: Any, name: str) -> Image.Image:
    if (space := ColourSpace.of_stream(stream)).needs_mapping:
        image = tone_mapping.to_srgb(_converted(frame, "rgb48le").to_ndarray(), space)
    else:
        image = _converted(frame, "rgb24").to_image()
    if (ratio := stream.sample_aspect_ratio) and ratio != 1:  # pixels that are not square
        width = max(round(image.width * ratio), 1)
        check_pixels(width, image.height, name)
        image = image.resize((width, image.height))
    if matrix := frame.side_data.get("DISPLAYMATRIX"):
        corner = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
        if (turn := _TURNS.get(tuple(np.sign(corner).tolist()))) is not None:
            return image.transpose(turn)
    return image
