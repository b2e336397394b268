"""Decode audio to mono samples at one rate."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.media.containers import Deadline, opened
from nemo_mm.data.media.timeline import WHOLE, TimeRange
from nemo_mm.errors import DataError

MAX_SECONDS = 4 * 3600
_LEAD_IN_SECONDS = 1.0  # a decoder needs some packets before its output is right


def decode(
    file: BinaryIO, name: str, sampling_rate: int, times: TimeRange = WHOLE
) -> NDArray[np.float32]:
    with opened(file, name) as container:
        stream = _audio_stream(container, name)
        frames = _frames(container, stream, name, times.start - _LEAD_IN_SECONDS)
        if (first := next(frames, None)) is None:
            raise _nothing_there(container, name, times)
        is_skipped_to = times.start > _LEAD_IN_SECONDS and first.pts is not None
        begins = _seconds(first.pts, stream) if is_skipped_to else 0.0
        start = max(round((times.start - begins) * sampling_rate), 0)
        stop = None if times.end is None else max(round((times.end - begins) * sampling_rate), 0)
        samples = _joined(_resampled(chain([first], frames), sampling_rate), stop)[start:stop]
        if not len(samples):
            raise _nothing_there(container, name, times)
    if not np.isfinite(samples).all():
        raise DataError(f"{name} is damaged: some of its samples are not numbers")
    return samples


def has_stream(file: BinaryIO, name: str) -> bool:
    with opened(file, name) as container:
        return bool(container.streams.audio)


def _audio_stream(container: Any, name: str) -> Any:
    if not container.streams.audio:
        raise DataError(f"{name} has no audio stream")
    _check_length(_stated_seconds(container), name)
    stream = container.streams.audio[0]
    if stream.codec_context is None:
        raise DataError(f"{name} uses an audio codec that cannot be decoded; encode it as FLAC")
    stream.codec_context.thread_count = 1  # the loader's workers are the parallelism
    return stream


def _frames(container: Any, stream: Any, name: str, not_before: float) -> Iterator[Any]:
    """Decode the packets from a time on. Seeking would be quicker, but is inexact in MP3 files."""
    deadline, seconds = Deadline(name), 0.0
    for packet in container.demux(stream):
        deadline.remaining()
        is_timed = not_before > 0 and packet.pts is not None and packet.duration
        if is_timed and not seconds and _seconds(packet.pts + packet.duration, stream) < not_before:
            continue
        for frame in packet.decode():
            seconds += frame.samples / frame.sample_rate
            _check_length(seconds, name)
            yield frame


def _resampled(frames: Iterable[Any], sampling_rate: int) -> Iterator[NDArray[np.float32]]:
    import av

    # The filter graph lasts until garbage is collected. If it had threads and that happened in a
    # forked process, it would wait for them for ever. Older versions offer no choice.
    options: dict[str, Any] = {"threads": 1} if hasattr(av.AudioResampler, "threads") else {}
    # Recordings that were joined may change their rate or their channels midway.
    for _, alike in groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
        resampler = av.AudioResampler(format="fltp", rate=sampling_rate, **options)
        for frame in chain(alike, [None]):
            # The mean of the channels: FFmpeg's own mix is louder, and leaves the range -1 to 1.
            yield from (part.to_ndarray().mean(axis=0) for part in resampler.resample(frame))


def _joined(parts: Iterable[NDArray[np.float32]], enough: int | None) -> NDArray[np.float32]:
    taken, count = [np.zeros(0, np.float32)], 0
    for part in parts:
        taken.append(part)
        count += len(part)
        if enough is not None and count >= enough:
            break
    return np.concatenate(taken)


def _seconds(stamp: int, stream: Any) -> float:
    return float((stamp - (stream.start_time or 0)) * stream.time_base)


def _stated_seconds(container: Any) -> float:
    return (container.duration or 0) / 1e6


def _nothing_there(container: Any, name: str, times: TimeRange) -> DataError:
    if times == WHOLE:
        return DataError(f"{name} holds no audio")
    return times.outside_error(name, _stated_seconds(container))


def _check_length(seconds: float, name: str) -> None:
    if seconds > MAX_SECONDS:
        raise DataError(f"{name} is longer than the limit of {MAX_SECONDS // 3600} hours; cut it")
