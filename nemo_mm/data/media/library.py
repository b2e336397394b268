"""Describe one dataset's media when indexing, and decode them when training."""

import base64
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nemo_mm.config.data_schema import DataConfig, SourceOptions
from nemo_mm.data.media import decord_reader, images, video
from nemo_mm.data.media.processor import MediaProcessor, VisibleRegion
from nemo_mm.data.media.store import MediaStore, label, open_media
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.sample import MediaItem
from nemo_mm.errors import DataError
from nemo_mm.utils.code_identity import code_identity
from nemo_mm.utils.files import fingerprint

_ENCODER_KEYS = {"image": "vision_encoder", "video": "vision_encoder", "audio": "audio_encoder"}


class MissingEncoderError(DataError):
    """The record is sound, but the model has no encoder for one of its kinds of media."""


class MediaLibrary:
    def __init__(
        self,
        data: DataConfig,
        media: MediaProcessor,
        folders: SourceOptions,
        home: Path,
        reward_sampler: str | None = None,
    ) -> None:
        """Open the media stores. Media lie in `home` unless `folders` says otherwise."""
        self._media = media
        default = open_media(folders.image_folder or home, data.cache_dir)
        self.stores: dict[str, MediaStore] = {"image": default}
        for kind, folder in (("video", folders.video_folder), ("audio", folders.audio_folder)):
            self.stores[kind] = open_media(folder, data.cache_dir) if folder else default
        self.sampling = video.FrameSampling(
            num_frames=data.num_frames,
            fps=data.video_fps,
            most_frames=data.video_maxlen,
            single_frame=data.splice_single_frame,
            reward_sampler=reward_sampler,
        )
        self._video_reader, self._decode_video = data.video_reader, video.decode
        if data.video_reader == "decord":
            decord_reader.require()
            self._decode_video = decord_reader.decode

    def identity(self) -> dict[str, Any]:
        """Return all that decides how many features a media item gives, and where boxes lie."""
        return {
            "stores": [store.identity() for store in self.stores.values()],
            "sampling": asdict(self.sampling),
            "region": self._media.region_key(),
        }

    def describe(self, kind: str, reference: Any, stats: ReadStats | None = None) -> MediaItem:
        """Check that a media item exists, and return it as the encoder takes it.

        It is opened only if its number of features depends on its content. The paths whose change
        would outdate the answer are added to `stats`.
        """
        watched = (stats or ReadStats()).watched
        self._require_encoder(kind)
        if kind == "audio":
            clip = self._locate(kind, reference, watched, opens=True)
            samples = len(self.stores[kind].audio(clip, self._media.sampling_rate))
            return self._media.encoder_input(MediaItem(kind, clip, 1, audio_samples=samples))
        is_frame_list = kind == "video" and isinstance(reference, list) and bool(reference)
        probes = kind == "video" and not is_frame_list and not self.sampling.fixed_count
        sources = [
            self._locate(kind, item, watched, probes or self._media.needs_size)
            for item in (reference if is_frame_list else [reference])
        ]
        source = sources if is_frame_list else sources[0]
        frames = 1 if kind == "image" else self._count_frames(source)
        width, height = self._size(kind, source) if self._media.needs_size else (1, 1)
        return self._media.encoder_input(MediaItem(kind, source, frames, height, width))

    def visible_region(self, reference: Any, stats: ReadStats | None = None) -> VisibleRegion:
        """Return an image's upright size, and the part of it that the tower's input shows."""
        self._require_encoder("image")
        source = self._locate("image", reference, (stats or ReadStats()).watched, opens=True)
        return self._media.visible_region(*self._size("image", source))

    def exists(self, item: MediaItem) -> bool:
        sources = item.source if isinstance(item.source, list) else [item.source]
        return all(self.stores[item.kind].find(name) for name in sources if isinstance(name, str))

    def fingerprint(self, item: MediaItem) -> str | None:
        """Hash all that decides what `load` gives. The pixels of a stored pack have no hash."""
        if isinstance(item.source, np.ndarray):
            return None
        sampling = [asdict(self.sampling), self._video_reader] if item.kind == "video" else None
        size = [item.kind, item.frames, item.height, item.width, item.audio_samples]
        return fingerprint([self.stamps(item), size, self._pixel_keys[item.kind], sampling])

    def stamps(self, item: MediaItem) -> list[Any]:
        """Return a stamp of each of the item's files, which changes with its content."""
        sources = item.source if isinstance(item.source, list) else [item.source]
        return [self.stores[item.kind].stamp(source) for source in sources]

    def colour_was_corrected(self, item: MediaItem) -> bool:
        """Return whether runs with checkpoints of format 1 or 2 saw the item in other colours."""
        if item.kind == "audio" or isinstance(item.source, np.ndarray):
            return False
        is_clip = item.kind == "video" and not isinstance(item.source, list)
        # The frames of one video come from one camera, so the first stands for all.
        source = item.source[0] if isinstance(item.source, list) else item.source
        with suppress(DataError), self.stores[item.kind].open(source) as file:
            return (video if is_clip else images).colour_is_corrected(file, label(source))
        return False  # a broken file is reported when it is loaded

    @cached_property
    def _pixel_keys(self) -> dict[str, str]:
        code = code_identity(type(self._media))
        return {
            kind: fingerprint([self._media.pixel_key(kind), code]) for kind in self._media.kinds
        }

    def seconds(self, item: MediaItem) -> float:
        """Return the duration of a video in seconds."""
        if isinstance(item.source, list):
            return len(item.source) / self.sampling.fps
        with self.stores["video"].open(item.source) as file:
            return video.probe(file, label(item.source)).seconds

    def blank(self, item: MediaItem) -> NDArray[Any]:
        return self._media.blank(item)

    def load(self, item: MediaItem) -> NDArray[Any]:
        """Return bytes or normalised floats [frames, height, width, 3], or [windows, samples]."""
        if isinstance(item.source, np.ndarray):
            return item.source
        if item.kind == "audio":
            samples = self.stores["audio"].audio(item.source, self._media.sampling_rate)
            return self._media.preprocess(item, samples)
        return self._media.preprocess(item, self.frames(item))

    def frames(self, item: MediaItem) -> list[Image.Image]:
        """Decode an item's frames. An audio clip has none, and is only checked by decoding it."""
        store = self.stores[item.kind]
        if item.kind == "audio":
            self.load(item)
            return []
        if item.kind == "image":
            return [store.image(item.source)]
        sampling = replace(self.sampling, num_frames=item.frames)
        if isinstance(item.source, list):
            return [
                store.image(item.source[at])
                for at in sampling.indices(len(item.source), self.seconds(item))
            ]
        with store.open(item.source) as file:
            return self._decode_video(file, label(item.source), sampling)

    def _require_encoder(self, kind: str) -> None:
        if kind not in self._media.kinds:
            raise MissingEncoderError(
                f"the record has {kind} input, but the model has no encoder for it; add one with "
                f"model.mm_cfg.{_ENCODER_KEYS[kind]}.from_pretrained"
            )

    def _locate(
        self, kind: str, reference: Any, watched: set[Path | None], opens: bool
    ) -> str | bytes:
        source = _name_or_bytes(reference, kind)
        if isinstance(source, bytes):
            return source
        store = self.stores[kind]
        stored_name = store.find(source)
        watched.add(store.watched(stored_name or source, content=opens))
        return stored_name or store.require(source)

    def _count_frames(self, source: Any) -> int:
        if count := self.sampling.fixed_count:
            return count
        if isinstance(source, list):  # frames have no times: take them all, up to the limit
            return len(self.sampling.indices(len(source), len(source) / self.sampling.fps))
        with self.stores["video"].open(source) as file:
            timeline = video.probe(file, label(source))
        return len(self.sampling.indices(timeline.total, timeline.seconds))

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
