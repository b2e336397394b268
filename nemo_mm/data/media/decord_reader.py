"""Read videos with the optional decord, in a process of its own, since some files hang it."""

import importlib.util
import pickle
from contextlib import closing
from functools import partial
from socket import socket
from typing import BinaryIO

from PIL import Image

from nemo_mm.data.media import animation, video
from nemo_mm.data.media.containers import Deadline
from nemo_mm.data.media.timeline import WHOLE, TimeRange
from nemo_mm.errors import ConfigError, DataError, first_line
from nemo_mm.utils.forking import forking
from nemo_mm.utils.workers import receive, send


def require() -> None:
    if importlib.util.find_spec("decord") is None:
        raise ConfigError(
            "model.data.video_reader=decord needs `pip install decord` (x86-64 only). "
            "The default, pyav, needs nothing."
        )


def decode(
    file: BinaryIO, name: str, sampling: video.FrameSampling, times: TimeRange = WHOLE
) -> list[Image.Image]:
    if animation.is_animation(file) or video.colour_is_corrected(file, name):
        return video.decode(file, name, sampling, times)  # decord can read neither rightly
    deadline = Deadline(name)
    timeline = video.probe(file, name)  # refuses broken files, and counts as the index did
    indices = sampling.within(timeline, times, name)
    with forking() as fork:
        child = fork(partial(_read, file, indices))
    with closing(child):
        try:
            child.socket.settimeout(deadline.remaining())
            frames = pickle.loads(receive(child.socket))
        except TimeoutError:
            raise deadline.error() from None
        except ConnectionError:
            frames = f"the reader was ended {child.fate()}"
    if isinstance(frames, str):
        raise DataError(f"decord cannot read {name} ({frames}); use model.data.video_reader=pyav")
    return [Image.fromarray(frame) for frame in frames]


def _read(file: BinaryIO, indices: list[int], connection: socket) -> None:
    try:
        import decord

        file.seek(0)
        frames = decord.VideoReader(file, num_threads=1).get_batch(indices).asnumpy()
    except Exception as error:  # decord raises several kinds
        frames = first_line(error)
    send(connection, pickle.dumps(frames))
