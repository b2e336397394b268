"""Rebuild, from our tokens and each item's pixels, all that a processor gives for a sample."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.media.processor import MediaLayout
from nemo_mm.data.sample import FrameTimes, Ids, MediaItem
from nemo_mm.errors import ConfigError, DataError, first_line
from nemo_mm.models.plain.module import config_from
from nemo_mm.models.published.processor import Expansion, PublishedProcessor, video_metadata
from nemo_mm.models.published.settings import published_of

Arrays = dict[str, NDArray[Any]]
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PROBE_SIZES = {"image": [(67, 150), (230, 120)], "video": [(64, 96), (64, 96)]}
_PROBE_TIMES = FrameTimes((0, 8, 16, 24), 32, 4.0)


class PlainMedia(PublishedProcessor):
    """Items are processed one by one, and their outputs joined when a sample needs them.

    Whether that gives what the processor does is checked once for each mix of kinds.
    """

    def __init__(self, spec: ModelSpec, data: DataConfig) -> None:
        super().__init__(spec, data)
        config = config_from(published_of(spec).config)
        names = (f"{kind}_token_{end}" for kind in ("image", "video") for end in ("id", "index"))
        self._feature_ids = {getattr(config, name, None) for name in names} - {None}
        self._token_types: list[str] = []
        self._axes: dict[tuple[str, ...], dict[str, int]] = {}
        self._needs_values: dict[str, bool] = {}

    def use_tokenizer(self, tokenizer: Any) -> None:
        super().use_tokenizer(tokenizer)
        try:
            if "image" not in self.kinds:
                raise DataError("the model's processor has no token for an image")
            self._join_axes(["image"])
        except DataError as error:
            raise ConfigError(
                f"This model is not supported: {error}. A plugin can add a family for it."
            ) from error

    def placeholders(self) -> dict[str, str]:
        """Count the wrappers that the chat template writes in, as Qwen3's processor moves them."""
        start, end = (getattr(self.hf, f"vision_{side}_token", "") for side in ("start", "end"))
        template = str(self.hf.tokenizer.chat_template)
        return {
            kind: wrapped if (wrapped := f"{start}{token}{end}") in template else token
            for kind, token in super().placeholders().items()
        }

    def feature_tokens(self) -> set[str]:
        tokens = self.hf.tokenizer.convert_ids_to_tokens(list(self._feature_ids))
        return set(filter(None, tokens)) or super().feature_tokens()

    def marks_media(self, ids: Ids) -> NDArray[np.bool_]:
        """Tell which ids the module would take for places of features."""
        return np.isin(ids, np.array(list(self._feature_ids)))

    def measure(self, item: MediaItem, outputs: Mapping[str, Any]) -> MediaItem:
        return item._replace(patches=self.layout(item).num_features, tiles=float(item.frames))

    def in_sample(self, items: list[MediaItem]) -> list[MediaItem]:
        if items:
            self._join_axes([item.kind for item in items])
        return items

    def model_inputs(self, ids: Ids, kinds: Sequence[str], outputs: Sequence[Any]) -> Arrays:
        """Return the module's arguments for one sequence, given what `preprocess` gave for it."""
        axes = self._join_axes(kinds) if kinds else {}
        joined = {name: _join(outputs, name, axis) for name, axis in axes.items()}
        return self._of_the_text(ids.tolist()) | joined

    def _of_the_text(self, ids: list[int]) -> Arrays:
        inputs = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
        # Without its token types, Gemma would be causal over an image, and raise nothing.
        for name in self._token_types:
            inputs[name] = np.array(self.hf.create_mm_token_type_ids([ids]), np.int64)
        return inputs

    def _expand_anew(self, item: MediaItem) -> Expansion:
        if not self._needs_values.get(item.kind):
            return super()._expand_anew(item)
        grey = Image.new("RGB", (item.width, item.height), "grey")
        text, _ = self.call(item, grey if item.kind == "image" else [grey] * item.frames)
        return Expansion(MediaLayout(self.pieces(text)), {})

    def _join_axes(self, kinds: Sequence[str]) -> dict[str, int]:
        """Return the axis along which each output is joined. Two of a kind stand for any number."""
        mix = tuple(kind for at, kind in enumerate(kinds) if kinds[:at].count(kind) < 2)
        if mix not in self._axes:
            try:
                self._axes[mix] = self._compare(mix)
            except Exception as error:  # each processor raises its own kinds
                raise DataError(
                    f"what {type(self.hf).__name__} gives for a sample with "
                    f"{' and '.join(f'one {kind}' for kind in mix)} cannot be rebuilt from its "
                    f"parts ({first_line(error)})"
                ) from error
        return self._axes[mix]

    def _compare(self, mix: tuple[str, ...]) -> dict[str, int]:
        """Make one sample both ways. Return the axes that give the processor's own outputs."""
        probes = [_probe(kind, mix[:at].count(kind)) for at, kind in enumerate(mix)]
        parts = self._chat(mix)
        theirs = self._whole_sample("".join(parts), probes)
        if not self._axes:
            self._token_types = [name for name in _TOKEN_TYPES if name in theirs]
        parts[1::2] = [self._text_of(*probe) for probe in probes]
        ids = self.hf.tokenizer("".join(parts), add_special_tokens=False)["input_ids"]
        ours = self._of_the_text(ids)
        outputs, axes = [self.preprocess(*probe) for probe in probes], {}
        for name, expected in theirs.items():
            if name in ours:
                is_equal = np.array_equal(ours[name], expected)
            else:
                fitting = (axis for axis in (0, 1) if _joins_to(expected, outputs, name, axis))
                axes[name] = next(fitting, -1)
                is_equal = axes[name] >= 0
            if not is_equal:
                raise DataError(f"its {name} would differ")
        return axes

    def _chat(self, mix: tuple[str, ...]) -> list[str]:
        """Return text and placeholders in turn, as the chat template writes them if it can."""
        spellings = [self.spellings[kind] for kind in mix]
        content = [*({"type": kind} for kind in mix), {"type": "text", "text": "b"}]
        with suppress(Exception):  # there may be none, and a template raises what it likes
            message = {"role": "user", "content": content}
            text = self.hf.tokenizer.apply_chat_template([message], tokenize=False)
            parts = re.split(f"({'|'.join(map(re.escape, spellings))})", text)
            if parts[1::2] == spellings:
                return parts
        return [*(part for spelling in spellings for part in ("a", spelling)), "b"]

    def _text_of(self, item: MediaItem, frames: list[Image.Image]) -> str:
        """Return an item's text, and note whether the processor can count it without pixels."""
        text, _ = self.call(item, frames[0] if item.kind == "image" else frames)
        if item.kind not in self._needs_values:
            try:
                counts_alike = super()._expand_anew(item).layout.pieces == self.pieces(text)
            except Exception:  # it reads the pixels, or hands them to Pillow
                counts_alike = False
            self._needs_values[item.kind] = not counts_alike
        if self.layout(item).pieces != self.pieces(text) or not self.layout(item).num_features:
            raise DataError(f"the tokens of one {item.kind} do not follow from its size")
        return text

    def _whole_sample(self, text: str, probes: list[tuple[MediaItem, list[Image.Image]]]) -> Arrays:
        options: dict[str, Any] = {}
        if images := [frames[0] for item, frames in probes if item.kind == "image"]:
            options["images"] = [images]
        if videos := [(item, frames) for item, frames in probes if item.kind == "video"]:
            options |= {
                "videos": [[frames for _, frames in videos]],
                "video_metadata": [
                    video_metadata(_PROBE_TIMES, item.width, item.height) for item, _ in videos
                ],
                "do_sample_frames": False,
            }
        outputs = self.hf(text=[text], add_special_tokens=False, return_tensors="pt", **options)
        return {name: np.asarray(outputs[name]) for name in outputs if name != "video_metadata"}


def _probe(kind: str, number: int) -> tuple[MediaItem, list[Image.Image]]:
    """Make up an oblong item of noise."""
    height, width = _PROBE_SIZES[kind][number]
    times = _PROBE_TIMES if kind == "video" else None
    item = MediaItem(kind, None, len(times.indices) if times else 1, height, width, times=times)
    noise = np.random.default_rng(number).integers(0, 256, (item.frames, height, width, 3))
    return item, [Image.fromarray(frame) for frame in noise.astype(np.uint8)]


def _join(outputs: Sequence[Any], name: str, axis: int) -> NDArray[Any]:
    """Join one output of several items. The other axes get zeros up to the largest item's size."""
    arrays = [item[name] for item in outputs if name in item]
    if len(arrays) == 1:
        return np.asarray(arrays[0])
    largest = np.max([array.shape for array in arrays], axis=0)

    def padded(array: NDArray[Any]) -> NDArray[Any]:
        lacking = largest - array.shape
        lacking[axis] = 0
        return np.pad(array, [(0, count) for count in lacking]) if lacking.any() else array

    return np.concatenate(list(map(padded, arrays)), axis)


def _joins_to(expected: NDArray[Any], outputs: Sequence[Any], name: str, axis: int) -> bool:
    try:
        found = _join(outputs, name, axis)
    except (ValueError, IndexError):  # no item has this output, or it has no such axis
        return False
    return found.shape == expected.shape and np.allclose(found, expected, atol=1e-5)
