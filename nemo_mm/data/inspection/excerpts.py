"""Turn samples into a form that a person can read."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from nemo_mm.data.sample import IGNORE_INDEX, Ids, MediaItem, Sample
from nemo_mm.data.text.tokenizer import Tokenizer
from nemo_mm.utils.console import quoted, shorten

_WIDTH = 240


class Span(NamedTuple):
    text: str
    style: str
    """`plain`, `trained`, `chosen`, `rejected` or `media`."""


def spans(sample: Sample, tokenizer: Tokenizer) -> list[Span]:
    """Split a sample into styled spans of text.

    They are decoded from the tokens, so they show what the model gets, after any truncation.
    """
    styles = np.where(sample.labels == IGNORE_INDEX, "plain", "trained").astype(object)
    for start, side in zip(sample.answer_starts, ("chosen", "rejected"), strict=False):
        styles[start:][sample.labels[start:] != IGNORE_INDEX] = side
    styles[0] = "plain"  # nothing predicts the first token
    for span in sample.placeholders:
        styles[span.start : span.start + span.length] = span.media_index
    styled_spans, start = [], 0
    for style, run in groupby(styles):
        stop = start + len(list(run))
        if isinstance(style, int):
            tokens = "1 token" if stop - start == 1 else f"{stop - start} tokens"
            styled_spans.append(Span(f"[{_named(sample.media[style])}: {tokens}]", "media"))
        else:
            styled_spans.append(Span(_continuation(sample.tokens, start, stop, tokenizer), style))
        start = stop
    return styled_spans


def _continuation(tokens: Ids, start: int, stop: int, tokenizer: Tokenizer) -> str:
    """Decode `tokens[start:stop]` after an anchor token, as some decoders strip a leading space."""
    anchor = [tokenizer.eos_id] if start else []
    return tokenizer.decode([*anchor, *tokens[start:stop].tolist()]).removeprefix(
        tokenizer.decode(anchor)
    )


def describe_sample(sample: Sample, tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    """Yield short rows that show a sample's text, and which of it is trained."""
    parts = spans(sample, tokenizer)
    yield "Example", quoted("".join(span.text for span in parts), _WIDTH)
    for style in ("trained", "chosen", "rejected"):
        if texts := [span.text for span in parts if span.style == style]:
            yield f" {style}", shorten(", ".join(map(repr, texts)), _WIDTH)
    if sample.ratings:
        yield " ratings", quoted(sample.ratings, _WIDTH)
    if sample.record:
        yield " columns", quoted(shown_columns(sample), _WIDTH)


def describe_template(name: str) -> str:
    return "auto (the tokenizer's own)" if name == "auto" else name


def id_rows(sample: Sample) -> list[tuple[str, str]]:
    """Return a row of token ids and one of labels. `7*3` stands for 7 7 7."""
    return [(" ids", _compact(sample.tokens)), (" labels", _compact(sample.labels))]


def shown_columns(sample: Sample) -> Any:
    """Return the columns that a prompt hands to the reward functions, as JSON can hold them."""
    return json.loads(sample.record)["columns"]


def _compact(ids: Ids) -> str:
    runs = ((token, len(list(run))) for token, run in groupby(ids.tolist()))
    return " ".join(f"{token}*{count}" if count > 1 else str(token) for token, count in runs)


def _named(item: MediaItem) -> str:
    if not item.start and item.end is None:
        return item.kind
    end = "its end" if item.end is None else f"{item.end:g} s"
    return f"{item.kind} from {item.start:g} s to {end}"
