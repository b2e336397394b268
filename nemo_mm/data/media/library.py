"""One dataset's media: described when indexing, and decoded when training."""

import base64
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nemo_mm.config.architecture import Architecture
from nemo_mm.config.audio_shape import SAMPLING_RATE
from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.media import decord_reader, images, video
from nemo_mm.data.media.pixels import Resizer
from nemo_mm.data.media.store import MediaStore, label, open_media
from nemo_mm.data.sample import Medium
from nemo_mm.errors import DataError
from nemo_mm.files import fingerprint


class MediaLibrary:
    def __init__(
        self, model: ModelConfig, architecture: Architecture, folders: SourceOptions, home: Path
    ) -> None:
        """Media lie in `home` unless `folders` says otherwise."""
        data, tower, self._audio = model.data, architecture.tower, architecture.audio
        pictures = open_media(folders.image_folder or home, data.cache_dir)
        self.stores: dict[str, MediaStore] = {"image": pictures}
        for kind, folder in (("video", folders.video_folder), ("audio", folders.audio_folder)):
            self.stores[kind] = open_media(folder, data.cache_dir) if folder else pictures
        limits = {
            "image": (data.image_min_pixels, data.image_max_pixels),
            "video": (data.video_min_pixels, data.video_max_pixels),
        }
        self._resizers = {
            kind: Resizer(tower, *limits[kind], data.resize_with) for kind in limits if tower
        }
        self._sampling = video.Sampling(
            num_frames=data.num_frames,
            fps=data.video_fps,
            most_frames=data.video_maxlen,
            single_frame=data.splice_single_frame,
            reward_sampler=model.reward.sample_type if architecture.scores else None,
        )
        self._keeps_aspect = tower is not None and tower.aspect == "keep"
        self._decode_video = video.decode
        if data.video_reader == "decord":
            decord_reader.require()
            self._decode_video = decord_reader.decode

    def identity(self) -> dict[str, Any]:
        """All that decides how many features a medium gives."""
        return {
            "stores": [store.identity() for store in self.stores.values()],
            "sampling": asdict(self._sampling),
            "keep": self._keeps_aspect
            and [[r.min_pixels, r.max_pixels] for r in self._resizers.values()],
        }

    def describe(self, kind: str, reference: Any, watched: set[Path | None]) -> Medium:
        """Check that a medium exists. It is opened only if its count of features depends on it.

        Adds to `watched` the paths whose change would outdate the answer.
        """
        if kind == "audio" and self._audio:
            sound = self._locate(kind, reference, watched, opens=True)
            samples = len(self.stores[kind].audio(sound, SAMPLING_RATE))
            return Medium(kind, sound, -(-samples // self._window), samples, 0)
        if kind not in self._resizers:
            raise DataError(f"the record has {kind} input, but the model has no encoder for it")
        is_frame_list = kind == "video" and isinstance(reference, list) and bool(reference)
        probes = kind == "video" and not is_frame_list and not self._sampling.fixed_count
        sources = [
            self._locate(kind, item, watched, probes or self._keeps_aspect)
            for item in (reference if is_frame_list else [reference])
        ]
        source = sources if is_frame_list else sources[0]
        frames = 1 if kind == "image" else self._count_frames(source)
        size = self._size(kind, source) if self._keeps_aspect else (1, 1)
        return Medium(kind, source, frames, *self._resizers[kind].input_size(*size))

    def exists(self, medium: Medium) -> bool:
        sources = medium.source if isinstance(medium.source, list) else [medium.source]
        return all(self.stores[medium.kind].find(name) for name in sources if isinstance(name, str))

    def fingerprint(self, medium: Medium) -> str | None:
        """Of all that decides what `load` gives. None for the pixels of a stored pack."""
        if isinstance(medium.source, np.ndarray):
            return None
        sources = medium.source if isinstance(medium.source, list) else [medium.source]
        stamps = [self.stores[medium.kind].stamp(source) for source in sources]
        sampling = medium.kind == "video" and [self._sampling, self._decode_video.__module__]
        return fingerprint(
            [stamps, medium._replace(source=None), self._resizers.get(medium.kind), sampling]
        )

    def seconds(self, medium: Medium) -> float:
        """Of a video."""
        if isinstance(medium.source, list):
            return len(medium.source) / self._sampling.fps
        with self.stores["video"].open(medium.source) as file:
            return video.probe(file, label(medium.source)).seconds

    def blank(self, medium: Medium) -> NDArray[Any]:
        """Takes the place of a broken file, whose sample has no weight."""
        if medium.kind == "audio":
            return np.zeros((medium.frames, self._window), np.float32)
        return np.zeros((medium.frames, medium.height, medium.width, 3), np.uint8)

    @property
    def _window(self) -> int:
        assert self._audio is not None
        return self._audio.window_seconds * SAMPLING_RATE

    def load(self, medium: Medium) -> NDArray[Any]:
        """[frames, height, width, 3] in bytes or normalised floats, or [windows, samples]."""
        if isinstance(medium.source, np.ndarray):
            return medium.source
        if medium.kind == "audio":
            windows = self.blank(medium)
            sound = self.stores["audio"].audio(medium.source, SAMPLING_RATE)
            windows.reshape(-1)[: len(sound)] = sound[: windows.size]
            return windows
        resize = self._resizers[medium.kind]
        return np.stack(
            [resize(frame, medium.height, medium.width) for frame in self.frames(medium)]
        )

    def frames(self, medium: Medium) -> list[Image.Image]:
        store = self.stores[medium.kind]
        if medium.kind == "audio":
            self.load(medium)
            return []
        if medium.kind == "image":
            return [store.image(medium.source)]
        sampling = replace(self._sampling, num_frames=medium.frames)
        if isinstance(medium.source, list):
            return [
                store.image(medium.source[at])
                for at in sampling.indices(len(medium.source), self.seconds(medium))
            ]
        with store.open(medium.source) as file:
            return self._decode_video(file, label(medium.source), sampling)

    def _locate(
        self, kind: str, reference: Any, watched: set[Path | None], opens: bool
    ) -> str | bytes:
        source = _name_or_bytes(reference, kind)
        if isinstance(source, bytes):
            return source
        store = self.stores[kind]
        found = store.find(source)
        watched.add(store.watched(found or source, content=opens))
        return found or store.require(source)

    def _count_frames(self, source: Any) -> int:
        if count := self._sampling.fixed_count:
            return count
        if isinstance(source, list):  # frames have no times: take them all, up to the limit
            return len(self._sampling.indices(len(source), len(source) / self._sampling.fps))
        with self.stores["video"].open(source) as file:
            timeline = video.probe(file, label(source))
        return len(self._sampling.indices(timeline.total, timeline.seconds))

    def _size(self, kind: str, source: Any) -> tuple[int, int]:
        if kind == "video" and not isinstance(source, list):
            return self.stores[kind].video(source, 1)[0].size
        first = source[0] if isinstance(source, list) else source
        with self.stores[kind].open(first) as file:
            return images.upright_size(file, label(first))


def _name_or_bytes(reference: Any, kind: str) -> str | bytes:
    if isinstance(reference, dict):  # as the `datasets` library stores media
        reference = reference.get("bytes") or reference.get("path")
    if isinstance(reference, bytes):
        return reference
    if not isinstance(reference, str):
        raise DataError(f"each {kind} must be a file name or bytes, not {reference!r:.60}")
    if reference.startswith("data:"):
        try:
            return base64.b64decode(reference.partition(",")[2])
        except ValueError as error:
            raise DataError(f"an embedded {kind} is not valid base64 ({error})") from error
    if reference.startswith(("http://", "https://")):
        raise DataError(f"{reference:.200} is an address; download it, and name the file")
    return unquote(reference[7:]) if reference.startswith("file://") else reference
