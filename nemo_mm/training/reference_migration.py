"""Take over the reference's scores from the folder of a run of checkpoint format 1 or 2.

Those formats knew a media file only by its name, size and time, which prove nothing. So their
scores serve only a run that could not resume otherwise, as the weights that it started from are
gone, and they never enter the shared cache. Their keys held the `repr` of classes, spelt out here.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any, cast

import numpy as np
import torch

from nemo_mm.checkpoint.manifest import Checkpoint
from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.media.timeline import WHOLE, TimeRange
from nemo_mm.data.sample import MediaItem
from nemo_mm.errors import DataError
from nemo_mm.training.reference_cache import ScoreCache
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.files import fingerprint

log = logging.getLogger(__name__)

_MEDIA_FOLDERS = ("image_folder", "video_folder", "audio_folder")
_CLASSES = {
    "decoder": "DecoderShape",
    "tower": "TowerShape",
    "projector": "ProjectorShape",
    "audio": "AudioShape",
    "audio_projector": "ProjectorShape",
    "marks": "MediaMarks",
    "lita": "LitaShape",
    "lora": "LoraShape",
}
_SAMPLING_FIELDS = ("num_frames", "fps", "most_frames", "single_frame", "reward_sampler")
_VIDEO_READERS = {"pyav": "video", "decord": "decord_reader"}


def adopt_format_2_scores(
    setup: TrainSetup, saved: Checkpoint, dtype: torch.dtype, cache: ScoreCache
) -> None:
    """Store all the run's scores under today's keys. A longer run may need past steps' again."""
    before, now = saved.config.model.data, setup.config.model.data
    if any(getattr(before, key) != getattr(now, key) for key in _MEDIA_FOLDERS):
        return
    parts = _spelt_parts(setup.spec, saved.manifest["architecture"])
    identity, reduction = (
        saved.manifest["objective"]["reference"],
        setup.objective.reference_cache_key(),
    )
    inputs = [identity, _spelt("Architecture", parts), setup.vocabulary.size, dtype, reduction]
    fp8 = setup.config.model.fp8_options()
    key = fingerprint([*inputs, fp8] if fp8 else inputs)
    known: dict[bytes, Any] = {}
    for path in (setup.config.exp_manager.run_folder / "reference" / key).glob("[!.]*.npy"):
        with suppress(OSError, ValueError, EOFError):  # its samples are then missed, and named
            known.update(np.load(path).tolist())
    names = defaultdict[bytes, set[bytes]](set)
    for item, name in cache.names_of(range(len(setup.data.corpus)) if known else ()).items():
        with suppress(DataError):
            names[_name(setup, item, parts["tower"])].add(name)
    # An old key that stands for several contents holds the scores of only one of them.
    adopted = {
        new.pop(): known[old] for old, new in names.items() if old in known and len(new) == 1
    }
    if adopted:
        log.warning(
            "The reference's weights are gone, so the run goes on with the scores that an earlier "
            "version stored. They have no checksum, and know media only by name, size and time."
        )
        cache.keep(adopted)


def _spelt(name: str, values: Mapping[str, str]) -> str:
    return f"{name}({', '.join(f'{field}={value}' for field, value in values.items())})"


def _spelt_parts(spec: ModelSpec, stored: dict[str, Any]) -> dict[str, str]:
    """Spell the model's present values, in the fields that the stored format had."""
    parts = {}
    for name, value in asdict(spec.without_sources()).items():
        if name in _CLASSES and value:
            parts[name] = _spelt(
                _CLASSES[name], {field: repr(value[field]) for field in stored[name]}
            )
        elif name in stored:
            parts[name] = repr(value)
    return parts


def _name(setup: TrainSetup, item: int, tower: str) -> bytes:
    part, local = setup.data.corpus.locate(item)
    (pair,) = part.samples(local)
    media = [_media_name(one, part.library, setup.config.model.data, tower) for one in pair.media]
    spans = ", ".join(
        "Slot(medium={}, start={}, length={})".format(*span) for span in pair.placeholders
    )
    content = f"[{media}, [{spans}], {pair.answer_starts}]".encode() + pair.tokens.tobytes()
    return hashlib.sha256(content).hexdigest()[:32].encode()


def _media_name(item: MediaItem, library: MediaLibrary, data: DataConfig, tower: str) -> str:
    size = [item.kind, None, item.frames, item.height or item.audio_samples, item.width]
    resizer, sampling = None, cast(Any, False)
    if item.kind != "audio":
        areas = {
            end: repr(getattr(data, f"{item.kind}_{end}")) for end in ("min_pixels", "max_pixels")
        }
        resizer = _spelt("Resizer", {"tower": tower, **areas, "library": repr(data.resize_with)})
    if item.kind == "video":
        values = {field: repr(getattr(library.sampling, field)) for field in _SAMPLING_FIELDS}
        sampling = [
            _spelt("Sampling", values),
            f"nemo_mm.data.media.{_VIDEO_READERS[data.video_reader]}",
        ]
    return fingerprint([_stamps(item, library), size, resizer, sampling])


def _stamps(item: MediaItem, library: MediaLibrary) -> list[Any]:
    if TimeRange(item.start, item.end) != WHOLE or library.colour_was_corrected(item):
        return []  # the item is now read differently, so no old key may match
    stamps: list[Any] = []
    for source in library.files(item):
        if not isinstance(source, str):
            stamps.append([hashlib.sha256(bytes(source)).hexdigest()])
        elif stamp := library.stores[item.kind].stamp(source):  # remote media have none
            status = stamp[0].stat()
            stamps.append([source, status.st_size, status.st_mtime_ns])
    return stamps
