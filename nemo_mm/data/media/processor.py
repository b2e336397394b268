"""Define what the data code needs to know about a model's media. Each family implements it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nemo_mm.data.sample import MediaItem, Pixels
from nemo_mm.data.text.render import Piece
from nemo_mm.errors import DataError

Box = tuple[float, float, float, float]
"""The left, top, right and bottom edges of a rectangle."""


class MediaLayout(NamedTuple):
    """Holds the tokens that stand in the place of one placeholder, such as `<image>`."""

    pieces: list[Piece]

    @property
    def num_features(self) -> int:
        """Count the tokens whose embeddings the encoder's features overwrite."""
        return sum(piece.repeat for piece in self.pieces if piece.overwritten)


class VisibleRegion(NamedTuple):
    """Says which part of an image the tower sees, so that a box can follow resizing."""

    width: int
    height: int
    """The size of the upright image."""
    box: Box
    """What the tower's input shows, in the image's pixels. Padding reaches past the image."""
    input_size: tuple[int, int]
    """The width and height of the tower's input."""


class MediaProcessor:
    """Lays out media as tokens, and prepares them for the encoder. This base class takes none."""

    kinds: Sequence[str] = ()
    """The kinds of media that the model has an encoder for, among `image`, `video` and `audio`."""
    special_tokens: Sequence[str] = ()
    """The tokens that layouts are made of. Typed inside a message, they stay text."""
    num_time_tokens = 0
    """How many tokens `<t0>`, `<t1>`, ... name the times within a video."""
    needs_size = False
    """Whether a layout depends on an image's size. If not, indexing opens no image."""
    needs_times = False
    """Whether a video's item must say which frames it holds, in `times`."""
    spellings: Mapping[str, str] = {}
    """For each kind, what the model's own chat template writes, and `layout` replaces."""
    box_unit = "norm1000"
    """The value of `model.data.norm_bbox` that the model was trained with."""
    sampling_rate = 16000

    def use_tokenizer(self, tokenizer: Any) -> None:
        """Take the model's tokenizer. This is called once, before anything else is asked."""

    def complete_template(self, source: str) -> str:
        """Return a Jinja template with what the model's own processor adds to it for media."""
        return source

    def choose_frames(self, total: int, seconds: float) -> list[int] | None:
        """Return the frames that the model's own processor takes of a clip, if it samples any."""
        return None

    def in_sample(self, items: list[MediaItem]) -> list[MediaItem]:
        """Return all items of one sample, for a family in which they affect each other."""
        return items

    def encoder_input(self, item: MediaItem) -> MediaItem:
        """Return the item as the encoder takes it, given its size in the file."""
        raise NotImplementedError

    def layout(self, item: MediaItem) -> MediaLayout:
        """Return the tokens of an item that `encoder_input` has sized. It reads no pixels."""
        raise NotImplementedError

    def preprocess(self, item: MediaItem, decoded: Any) -> Pixels:
        """Turn PIL frames into bytes [frames, height, width, 3], or audio to [windows, samples]."""
        raise NotImplementedError

    def visible_region(self, width: int, height: int) -> VisibleRegion:
        """Return what `preprocess` keeps of an upright image of this size."""
        raise DataError(
            f"boxes cannot be placed, since {type(self).__name__} does not say how it crops or "
            "pads an image; give it a `visible_region` method, or write the boxes into the text"
        )

    def blank(self, item: MediaItem) -> Pixels:
        """Return what takes the place of a broken file, whose sample gets no weight."""
        if item.kind == "audio":
            return self.preprocess(item, np.zeros(0, np.float32))
        return np.zeros((item.frames, item.height, item.width, 3), np.uint8)

    def layout_key(self) -> object:
        """Return all that `encoder_input` and `layout` depend on, for the key of an index."""
        return None

    def region_key(self) -> object:
        """Return all that `visible_region` depends on, for the key of an index."""
        return None

    def pixel_key(self, kind: str) -> object:
        """Return all that `preprocess` depends on, for the keys of cached features and scores."""
        return None
