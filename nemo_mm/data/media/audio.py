"""Decode audio to mono samples at one rate."""

from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from nemo_mm.data.media.containers import Deadline, opened
from nemo_mm.errors import DataError

MAX_SECONDS = 4 * 3600


def decode(file: BinaryIO, name: str, sampling_rate: int) -> NDArray[np.float32]:
    import av

    deadline, parts, count = Deadline(name), [], 0
    with opened(file, name) as container:
        if not container.streams.audio:
            raise DataError(f"{name} has no audio stream")
        _check_length((container.duration or 0) / av.time_base, name)
        resampler = av.AudioResampler(format="fltp", rate=sampling_rate)
        for frame in container.decode(container.streams.audio[0]):
            deadline.remaining()
            count += frame.samples
            _check_length(count / frame.sample_rate, name)
            parts += resampler.resample(frame)
        parts += resampler.resample(None)
    if not parts:
        raise DataError(f"{name} holds no audio")
    # The mean of the channels: FFmpeg's own mix is louder, and leaves the range -1 to 1.
    return np.concatenate([part.to_ndarray().mean(axis=0) for part in parts])


def _check_length(seconds: float, name: str) -> None:
    if seconds > MAX_SECONDS:
        raise DataError(f"{name} is longer than the limit of {MAX_SECONDS // 3600} hours; cut it")
