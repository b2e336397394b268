"""Let a model's own processor say what the tokens and the pixels of one media item are."""

import math
import re
from collections.abc import Mapping
from copy import copy
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from nemo_mm.config.data_schema import DataConfig
from nemo_mm.config.model_spec import ModelSpec
from nemo_mm.data.media.processor import MediaLayout, MediaProcessor
from nemo_mm.data.sample import FrameTimes, MediaItem, Pixels
from nemo_mm.data.text.render import Piece
from nemo_mm.errors import DataError, first_line
from nemo_mm.models.published.settings import build_hf_processor, published_of, resizes_with_pillow

_REMEMBERED_SHAPES = 4096
# These outputs have a value for each token, and so belong to a sample rather than to an item.
_OF_THE_TEXT = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}


class Expansion(NamedTuple):
    """Holds what the processor makes of an item of some size."""

    layout: MediaLayout
    outputs: Mapping[str, Any]
    """Its outputs, of which the pixels have a shape but no values."""


class PublishedProcessor(MediaProcessor):
    """An item keeps the size that it has in its file, since the processor does all resizing.

    To count an item's tokens, the processor runs on a tensor of that size without values.
    """

    needs_size = needs_times = True
    hf: Any
    """The processor of transformers."""

    def __init__(self, spec: ModelSpec, data: DataConfig) -> None:
        self.spec, self.settings = spec, published_of(spec).processor
        self._expand = lru_cache(_REMEMBERED_SHAPES)(self._expand_anew)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_expand": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _expand=lru_cache(_REMEMBERED_SHAPES)(self._expand_anew))

    def use_tokenizer(self, tokenizer: Any) -> None:
        self.hf = self._for_tensors = build_hf_processor(self.settings, tokenizer, False)
        if resizes_with_pillow(self.settings):  # which cannot take the tensors without values
            self.hf = build_hf_processor(self.settings, tokenizer, True)
        self.spellings = self.placeholders()
        self.kinds = list(self.spellings)
        added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, added))})")
        named = [text for name, text in vars(self.hf).items() if name.endswith("_token")]
        texts = [*self.spellings.values(), *sorted(self.feature_tokens()), *named]
        markup = " ".join(map(str, [*texts, self.wrapping_text()]))
        self.special_tokens = list(dict.fromkeys(self._added.findall(markup)))

    def placeholders(self) -> dict[str, str]:
        """Return the text that the processor expands, for each kind of media that it takes."""
        kinds = (kind for kind in ("image", "video") if f"{kind}_processor" in self.settings)
        tokens = {kind: getattr(self.hf, f"{kind}_token", None) for kind in kinds}
        return {kind: str(token) for kind, token in tokens.items() if token}

    def feature_tokens(self) -> set[str]:
        """Return the tokens whose embeddings the features overwrite."""
        tokens = (getattr(self.hf, f"{kind}_token", None) for kind in ("image", "video"))
        return {str(token) for token in tokens if token}

    def wrapping_text(self) -> str:
        """Return a text with any further tokens of a layout, which the processor does not name."""
        return ""

    def options(self, item: MediaItem) -> dict[str, Any]:
        """Return more keywords for the processor's call."""
        return {}

    def alike(self, item: MediaItem) -> MediaItem:
        """Return one item for all that expand alike, so that the processor runs less often."""
        return item

    def measure(self, item: MediaItem, outputs: Mapping[str, Any]) -> MediaItem:
        """Set `patches`, `tiles` and any `grid`. This counts tiles of the tower's own size."""
        tower = self.spec.tower
        assert tower is not None
        tiles = math.prod(pixels_in(outputs).shape[:-3])
        patches = tiles * (tower.image_size // tower.patch_dim) ** 2
        return item._replace(patches=patches, tiles=float(tiles))

    def choose_frames(self, total: int, seconds: float) -> list[int] | None:
        videos = self.hf.video_processor
        if not videos.do_sample_frames:
            return None
        try:
            indices = videos.sample_frames(video_metadata(FrameTimes((), total, seconds)))
        except ValueError:  # the clip has fewer frames than it asks for
            return None
        return [min(int(index), total - 1) for index in indices]

    def encoder_input(self, item: MediaItem) -> MediaItem:
        return self.measure(item, self.expansion(item).outputs)

    def layout(self, item: MediaItem) -> MediaLayout:
        return self.expansion(item).layout

    def expansion(self, item: MediaItem) -> Expansion:
        size = MediaItem(item.kind, None, item.frames, item.height, item.width, item.audio_samples)
        return self._expand(self.alike(size._replace(times=item.times, is_alone=item.is_alone)))

    def preprocess(self, item: MediaItem, decoded: Any) -> Pixels:
        size = (item.width, item.height)  # frames in a list may differ from the first
        frames = [frame if frame.size == size else frame.resize(size) for frame in decoded]
        _, outputs = self.call(item, frames[0] if item.kind == "image" else frames)
        return {name: np.asarray(value) for name, value in outputs.items()}

    def blank(self, item: MediaItem) -> Pixels:
        # Some models take a black tile for padding, and drop it.
        grey = Image.new("RGB", (item.width, item.height), "grey")
        return self.preprocess(item, [grey] * item.frames)

    def call(self, item: MediaItem, medium: Any, **options: Any) -> tuple[str, dict[str, Any]]:
        """Run the processor on one item. Return the expanded text, and the item's outputs."""
        processor = copy(self._for_tensors if isinstance(medium, torch.Tensor) else self.hf)
        processor.tokenizer = tokenizer = _Listener(self.hf.tokenizer)
        options[f"{item.kind}s"] = [[medium]]  # a list of items for each text
        if item.kind == "video":
            assert item.times is not None
            metadata = video_metadata(item.times, item.width, item.height)
            options |= {"video_metadata": [metadata], "do_sample_frames": False}
        try:
            outputs = processor(
                text=[self.spellings[item.kind]],
                return_tensors="pt",
                **options | self.options(item),
            )
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            raise DataError(
                f"the model's processor refuses this {item.kind} of {item.width} x {item.height} "
                f"pixels ({first_line(error)})"
            ) from error
        kept = outputs.keys() - _OF_THE_TEXT - {"video_metadata"}
        return tokenizer.text, {name: outputs[name] for name in sorted(kept)}

    def pieces(self, text: str) -> list[Piece]:
        """Cut an expanded text into runs of one special token, and the ordinary text between."""
        features, pieces = self.feature_tokens(), []
        for part, run in groupby(filter(None, self._added.split(text))):
            if self._added.fullmatch(part):
                pieces.append(Piece(part, repeat=len(list(run)), overwritten=part in features))
            else:
                pieces.append(Piece(part, typed=True))
        return pieces

    def layout_key(self) -> object:
        import transformers

        return [self.settings, self.spec.tower, transformers.__version__]

    def region_key(self) -> object:
        return self.settings.get("image_processor")

    def pixel_key(self, kind: str) -> object:
        return [self.settings, "pillow"] if resizes_with_pillow(self.settings) else self.settings

    def _expand_anew(self, item: MediaItem) -> Expansion:
        shape = (3, item.height, item.width)
        shape = shape if item.kind == "image" else (item.frames, *shape)  # type: ignore[assignment]
        empty = torch.empty(shape, dtype=torch.uint8, device="meta")
        text, outputs = self.call(item, empty, input_data_format="channels_first")
        return Expansion(MediaLayout(self.pieces(text)), outputs)


class _Listener:
    """Stands in for the tokenizer, and notes the text that the processor hands to it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.text = tokenizer, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any, **options: Any) -> Any:
        self.text = text if isinstance(text, str) else text[0]
        return self._tokenizer(text, **options)


def pixels_in(outputs: Mapping[str, Any]) -> Any:
    """Return the pixels among a processor's outputs for one image or video."""
    return outputs["pixel_values" if "pixel_values" in outputs else "pixel_values_videos"]


def video_metadata(times: FrameTimes, width: int | None = None, height: int | None = None) -> Any:
    """Tell the processor the frames' times. Without them, it would assume 24 frames a second."""
    from transformers.video_utils import VideoMetadata

    return VideoMetadata(
        total_num_frames=times.total,
        fps=times.total / times.seconds if times.seconds else None,
        width=width,
        height=height,
        duration=times.seconds,
        frames_indices=list(times.indices),
    )
