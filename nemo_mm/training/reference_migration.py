"""Take over the reference's scores from the folder of a run of checkpoint format 1 or 2.

Those formats keyed scores by the `repr` of their classes, which is spelt out again here. Without
it, such a run could not resume once the weights that it started from were gone.
"""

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
from nemo_mm.data.sample import MediaItem
from nemo_mm.errors import DataError
from nemo_mm.training.reference_cache import ScoreCache, read_scores, score_name
from nemo_mm.training.setup import TrainSetup
from nemo_mm.utils.files import fingerprint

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
    if saved.manifest["format"] > 2:
        return
    parts = _spelt_parts(setup.spec, saved.manifest["architecture"])
    identity, reduction = (
        saved.manifest["objective"]["reference"],
        setup.objective.reference_cache_key(),
    )
    inputs = [identity, spelt("Architecture", parts), setup.vocabulary.size, dtype, reduction]
    fp8 = setup.config.model.fp8_options()
    key = fingerprint([*inputs, fp8] if fp8 else inputs)
    known = read_scores([setup.config.exp_manager.run_folder / "reference" / key])
    if not known:
        return
    items, adopted = np.arange(len(setup.data.corpus)), []
    scores = cache.read(items, reads_stored_scores=False)
    for item in items[np.isnan(scores[:, 0])].tolist():
        with suppress(DataError, KeyError):  # it is scored anew
            scores[item] = known[_name(setup, item, parts["tower"])]
            adopted.append(item)
    if adopted:
        cache.write(adopted, scores)


def spelt(name: str, values: Mapping[str, str]) -> str:
    return f"{name}({', '.join(f'{field}={value}' for field, value in values.items())})"


def _spelt_parts(spec: ModelSpec, stored: dict[str, Any]) -> dict[str, str]:
    """Spell the model's present values, in the fields that the stored format had."""
    parts = {}
    for name, value in asdict(spec.without_sources()).items():
        if name in _CLASSES and value:
            parts[name] = spelt(
                _CLASSES[name], {field: repr(value[field]) for field in stored[name]}
            )
        elif name in stored:
            parts[name] = repr(value)
    return parts


def _name(setup: TrainSetup, item: int, tower: str) -> bytes:
    part, local = setup.data.corpus.locate(item)
    (pair,) = part.samples(local)
    media = [
        format_2_media_name(one, part.library, setup.config.model.data, tower) for one in pair.media
    ]
    spans = ", ".join(
        "Slot(medium={}, start={}, length={})".format(*span) for span in pair.placeholders
    )
    return score_name(
        f"[{media}, [{spans}], {pair.answer_starts}]".encode() + pair.tokens.tobytes()
    )


def format_2_media_name(
    item: MediaItem, library: MediaLibrary, data: DataConfig, tower: str
) -> str:
    size = [item.kind, None, item.frames, item.height or item.audio_samples, item.width]
    resizer, sampling = None, cast(Any, False)
    if item.kind != "audio":
        areas = {
            end: repr(getattr(data, f"{item.kind}_{end}")) for end in ("min_pixels", "max_pixels")
        }
        resizer = spelt("Resizer", {"tower": tower, **areas, "library": repr(data.resize_with)})
    if item.kind == "video":
        values = {field: repr(getattr(library.sampling, field)) for field in _SAMPLING_FIELDS}
        sampling = [
            spelt("Sampling", values),
            f"nemo_mm.data.media.{_VIDEO_READERS[data.video_reader]}",
        ]
    return fingerprint([library.stamps(item), size, resizer, sampling])
