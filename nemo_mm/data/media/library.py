"""Describe one dataset's media when indexing, and decode them when training."""

from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nemo_mm.config.data_schema import DataConfig, SourceOptions
from nemo_mm.data.conversation import Excerpt
from nemo_mm.data.media import audio, decord_reader, image_files, images, video
from nemo_mm.data.media.locations import open_media
from nemo_mm.data.media.processor import MediaProcessor, VisibleRegion
from nemo_mm.data.media.references import locate
from nemo_mm.data.media.store import MediaStore, Stamp, label
from nemo_mm.data.media.timeline import WHOLE, Timeline, TimeRange
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.remote.paths import AnyPath
from nemo_mm.data.sample import FrameTimes, MediaItem, Pixels
from nemo_mm.errors import DataError
from nemo_mm.utils.code_identity import code_identity
from nemo_mm.utils.files import changed_fields, fingerprint

_ENCODER_KEYS = {"image": "vision_encoder", "video": "vision_encoder", "audio": "audio_encoder"}
_USUAL_FPS = 2.0
_OVERRUN_SECONDS = 0.1  # annotations round a clip's length


class MissingEncoderError(DataError):
    """The record is sound, but the model has no encoder for one of its kinds of media."""


class MediaLibrary:
    def __init__(
        self,
        data: DataConfig,
        media: MediaProcessor,
        folders: SourceOptions,
        home: AnyPath,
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
            fps=_USUAL_FPS if data.video_fps == "auto" else data.video_fps,
            most_frames=data.video_maxlen,
            single_frame=data.splice_single_frame,
            reward_sampler=reward_sampler,
        )
        choices = (data.num_frames, data.splice_single_frame, reward_sampler)
        self._model_samples = data.video_fps == "auto" and not any(choices)
        self._hears_videos = bool(data.use_audio_in_video)
        self._video_reader, self._decode_video = data.video_reader, video.decode
        if data.video_reader == "decord":
            decord_reader.require()
            self._decode_video = decord_reader.decode

    def identity(self) -> dict[str, Any]:
        """Return all that decides how many features a media item gives, and where boxes lie."""
        return {
            "stores": [store.identity() for store in self.stores.values()],
            "sampling": [asdict(self.sampling), self._model_samples, self._hears_videos],
            "region": self._media.region_key(),
        }

    def describe_all(
        self, references: list[tuple[str, Any]], stats: ReadStats | None = None
    ) -> list[MediaItem]:
        """Describe the media of one sample, given as in `Conversation.media`."""
        stats, items = stats or ReadStats(), []
        for reference in references:
            items.append(item := self.describe(*reference, stats))
            if self._hears_videos and item.kind == "video":
                items += self._soundtrack(item, stats)
        return self._media.in_sample(items)

    def _soundtrack(self, clip: MediaItem, stats: ReadStats) -> list[MediaItem]:
        """Describe the sound of the part of a video that is used, unless it has none."""
        store, has_sound = self.stores["video"], False
        if not self._frame_files(clip):
            if isinstance(clip.source, str):
                stats.watched.add(store.watched(clip.source, content=True))
            with store.open(clip.source) as file:
                has_sound = audio.has_stream(file, label(clip.source))
        if not has_sound:
            stats.warnings["Some videos have no sound, so the model gets only their frames."] += 1
            return []
        item = MediaItem(
            "audio", clip.source, 1, start=clip.start, end=clip.end, is_soundtrack=True
        )
        encoded = self._media.encoder_input(item._replace(audio_samples=len(self._samples(item))))
        return [encoded._replace(start=clip.start, end=clip.end, is_soundtrack=True)]

    def _store(self, item: MediaItem) -> MediaStore:
        return self.stores["video" if item.is_soundtrack else item.kind]

    def describe(self, kind: str, reference: Any, stats: ReadStats | None = None) -> MediaItem:
        """Check that a media item exists, and return it as the encoder takes it.

        It is opened only if its number of features depends on its content. The paths whose change
        would outdate the answer are added to `stats`.
        """
        stats, times = stats or ReadStats(), WHOLE
        self._require_encoder(kind)
        if isinstance(reference, Excerpt):
            reference, times = reference.source, TimeRange(reference.start, reference.end)
        if kind == "image":
            item = self._describe_image(reference, stats)
        elif kind == "video":
            item = self._describe_video(reference, times, stats)
        else:
            item = self._describe_audio(reference, times, stats)
        item = self._media.encoder_input(item)
        return item if times == WHOLE else item._replace(start=times.start, end=times.end)

    def visible_region(self, reference: Any, stats: ReadStats | None = None) -> VisibleRegion:
        """Return an image's upright size, and the part of it that the tower's input shows."""
        self._require_encoder("image")
        source = locate(reference, "image", self.stores["image"], stats or ReadStats(), opens=True)
        return self._media.visible_region(*self._image_size("image", source))

    def exists(self, item: MediaItem) -> bool:
        """Return whether the same files would be found again, and give the same item."""
        store = self._store(item)
        sources = item.source if isinstance(item.source, list) else [item.source]
        names = [name for name in sources if isinstance(name, str)]
        if any(map(store.now_holds, names)):
            return False
        if all(map(store.find, names)):
            return True
        if item.is_soundtrack:  # its video, which has the same file, decides
            return True
        with suppress(DataError):
            return self.describe(item.kind, Excerpt(item.source, item.start, item.end)) == item
        return False

    def fingerprint(self, item: MediaItem) -> str | None:
        """Hash the item's content, and all settings that decide what `load` makes of it.

        The decoders' code is left to the caller. The pixels of a stored pack have no hash.
        """
        if isinstance(item.source, np.ndarray):
            return None
        content = [self._store(item).digest(source) for source in self.files(item)]
        reading: Any = self._media.sampling_rate if item.kind == "audio" else None
        if item.kind == "video":
            reading = [
                changed_fields(self.sampling),
                self._video_reader,
                bool(self._frame_files(item)),
            ]
        defaults = MediaItem._field_defaults | {"source": item.source}
        shape = {name: held for name, held in item._asdict().items() if held != defaults.get(name)}
        return fingerprint([content, shape, self._pixel_keys[item.kind], reading])

    def files(self, item: MediaItem) -> list[Any]:
        """Return the name or the bytes of each file that an item is read from."""
        return self._frame_files(item) or [item.source]

    def stamps(self, item: MediaItem) -> list[Stamp]:
        """Return the files on disk that hold an item, each with its `file_stamp`."""
        names = (source for source in self.files(item) if isinstance(source, str))
        return list(filter(None, map(self._store(item).stamp, names)))

    def colour_was_corrected(self, item: MediaItem) -> bool:
        """Return whether runs with checkpoints of format 1 or 2 saw the item in other colours."""
        if item.kind == "audio" or isinstance(item.source, np.ndarray):
            return False
        is_list = isinstance(item.source, list)
        reader = video if item.kind == "video" and not is_list else images
        for source in item.source if is_list else [item.source]:
            # Those runs could read neither a broken file nor a folder of frames.
            with suppress(DataError), self._store(item).open(source) as file:
                if reader.colour_is_corrected(file, label(source)):
                    return True
        return False

    @cached_property
    def _pixel_keys(self) -> dict[str, str]:
        code = code_identity(type(self._media))
        return {
            kind: fingerprint([self._media.pixel_key(kind), code]) for kind in self._media.kinds
        }

    def seconds(self, item: MediaItem) -> float:
        """Return the duration of a video, or of the part that is used, in seconds."""
        return self._timeline(item.source).cut(_times(item), label(item.source))[1]

    def blank(self, item: MediaItem) -> Pixels:
        return self._media.blank(item)

    def load(self, item: MediaItem) -> Pixels:
        """Decode an item, and return what `MediaProcessor.preprocess` makes of it."""
        if isinstance(item.source, np.ndarray):
            return item.source
        if item.kind == "audio":
            return self._media.preprocess(item, self._samples(item))
        return self._media.preprocess(item, self.frames(item))

    def frames(self, item: MediaItem) -> list[Image.Image]:
        """Decode an item's frames. An audio clip has none, and is only checked by decoding it."""
        store = self._store(item)
        if item.kind == "audio":
            self.load(item)
            return []
        if item.kind == "image":
            return [store.image(item.source)]
        sampling, name = replace(self.sampling, num_frames=item.frames), label(item.source)
        if item.times:
            sampling = video.ChosenFrames(chosen=item.times.indices)
        if frames := self._frame_files(item):
            indices = sampling.within(self._timeline(frames), _times(item), name)
            return [store.image(frames[at]) for at in indices]
        with store.open(item.source) as file:
            return self._decode_video(file, name, sampling, _times(item))

    def _require_encoder(self, kind: str) -> None:
        if kind == "video" and kind not in self._media.kinds and "image" in self._media.kinds:
            raise MissingEncoderError(
                "the record has a video, but the model's processor takes none; give some of its "
                "frames as images"
            )
        if kind not in self._media.kinds:
            raise MissingEncoderError(
                f"the record has {kind} input, but the model has no encoder for it; add one with "
                f"model.mm_cfg.{_ENCODER_KEYS[kind]}.from_pretrained"
            )

    def _describe_image(self, reference: Any, stats: ReadStats) -> MediaItem:
        needs_size = self._media.needs_size
        source = locate(reference, "image", self.stores["image"], stats, opens=needs_size)
        # A missing extra should stop the run before its first step.
        opens = needs_size or (_is_named_heif(source) and not image_files.reads_heif())
        width, height = self._image_size("image", source) if opens else (1, 1)
        return MediaItem("image", source, 1, height, width)

    def _describe_video(self, reference: Any, times: TimeRange, stats: ReadStats) -> MediaItem:
        store, needs_size, count = self.stores["video"], self._media.needs_size, None
        if times == WHOLE and not self._media.needs_times:
            count = self.sampling.fixed_count
        source: Any
        if isinstance(reference, list) and reference:
            source = [
                locate(frame, "video", store, stats, needs_size, is_frame=True)
                for frame in reference
            ]
        else:
            source = locate(reference, "video", store, stats, needs_size or not count)
        taken = None if count else self._choose_frames(source, times, stats)
        width, height = self._video_size(source, times) if needs_size else (1, 1)
        item = MediaItem(
            "video", source, len(taken.indices) if taken else count or 0, height, width
        )
        return item._replace(times=taken) if self._media.needs_times else item

    def _describe_audio(self, reference: Any, times: TimeRange, stats: ReadStats) -> MediaItem:
        source = locate(reference, "audio", self.stores["audio"], stats, opens=True)
        times.check_order(label(source))
        count = len(self._samples(MediaItem("audio", source, 1, start=times.start, end=times.end)))
        _note_overrun(times, count / self._media.sampling_rate, stats)
        return MediaItem("audio", source, 1, audio_samples=count)

    def _choose_frames(self, source: Any, times: TimeRange, stats: ReadStats) -> FrameTimes:
        times.check_order(label(source))
        frames, seconds = self._timeline(source).cut(times, label(source))
        _note_overrun(times, seconds, stats)
        if times != WHOLE and self.stores["video"].frames_of(source):
            stats.warnings[
                "A list or a folder of frames has no times, so its range is cut as if it had "
                f"{self.sampling.fps:g} frames a second. Set model.data.video_fps to its rate."
            ] += 1
        # A list of frames has been sampled already.
        asks_model = self._model_samples and not self.stores["video"].frames_of(source)
        indices = self._media.choose_frames(len(frames), seconds) if asks_model else None
        if not indices or len(indices) > self.sampling.most_frames:
            indices = self.sampling.indices(len(frames), seconds)
        return FrameTimes(tuple(indices), len(frames), seconds)

    def _frame_files(self, item: MediaItem) -> list[Any]:
        return self.stores["video"].frames_of(item.source) if item.kind == "video" else []

    def _timeline(self, source: Any) -> Timeline:
        store = self.stores["video"]
        if frames := store.frames_of(source):  # they have no times, so the sampling takes them all
            return Timeline([], [], len(frames), len(frames) / self.sampling.fps)
        if not isinstance(source, str):
            return video.probe(store.open(source), label(source))
        return _probe(store, source, store.stamp(source))

    def _samples(self, item: MediaItem) -> NDArray[np.float32]:
        with self._store(item).open(item.source) as file:
            return audio.decode(file, label(item.source), self._media.sampling_rate, _times(item))

    def _image_size(self, kind: str, source: str | bytes) -> tuple[int, int]:
        with self.stores[kind].open(source) as file:
            return images.upright_size(file, label(source))

    def _video_size(self, source: Any, times: TimeRange) -> tuple[int, int]:
        store = self.stores["video"]
        if frames := store.frames_of(source):
            return self._image_size("video", frames[0])
        with store.open(source) as file:
            first = video.FrameSampling(single_frame="first")
            return video.decode(file, label(source), first, times)[0].size


@lru_cache(maxsize=4)
def _probe(store: MediaStore, name: str, stamp: Stamp | None) -> Timeline:
    """Probe a clip once for the records in a row that use parts of it. `stamp` is for the key."""
    with store.open(name) as file:
        return video.probe(file, name)


def _times(item: MediaItem) -> TimeRange:
    return TimeRange(item.start, item.end)


def _note_overrun(times: TimeRange, seconds: float, stats: ReadStats) -> None:
    if times.end is not None and times.end - times.start - seconds > _OVERRUN_SECONDS:
        stats.repairs["ended a time range at the end of its clip"] += 1


def _is_named_heif(source: str | bytes) -> bool:
    return isinstance(source, str) and source[-5:].lower() in (".heic", ".heif")
