"""Tokenise each distinct word once, for tokenizers whose tokens never reach into the next word."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any

_MOST_WORDS, _LONGEST_WORD = 100_000, 64  # about 30 MB
_BLANK = r"\s\u2581"  # SentencePiece writes a space as U+2581
# A word takes the white space before it, and ends only where a space follows something else.
_WORD = re.compile(rf"(?s:.)[^ ]*(?:(?<=[{_BLANK}]) [^ ]*)*")
_REACHES_OVER = re.compile(rf"[^{_BLANK}\ufffd][ \u2581]")
_PROBE = "It's 12 345.\n\n  A  b\t (c) e\u0301 \u0301 \u7ea2 \U0001f7e5, 'll - -\r\n x "


def encode_whole(backend: Any, text: str, offsets: Iterable[int]) -> tuple[list[int], list[int]]:
    """Return the ids of a text, and how many tokens start before each character offset."""
    encoding = backend.encode(text, add_special_tokens=False)
    starts = [start for start, _ in encoding.offsets]
    return encoding.ids, [bisect_left(starts, offset) for offset in offsets]


class WordCache:
    """Gives the results of `encode_whole` several times faster, as most words recur."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._ids: dict[str, tuple[int, ...]] = {}
        self._starts: dict[str, tuple[int, ...]] = {}

    @classmethod
    def fitting(cls, backend: Any, state: dict[str, Any]) -> "WordCache | None":
        """Return a cache if words can be tokenised apart, given the tokenizer's JSON state."""
        if not _keeps_words_apart(backend, state):
            return None
        cache = cls(backend)
        for word in _WORD.findall(_PROBE):
            cache.encode(word, [])
        offsets = range(len(_PROBE) + 1)
        is_exact = cache.encode(_PROBE, offsets) == encode_whole(backend, _PROBE, offsets)
        return cache if is_exact else None

    def encode(self, text: str, offsets: Iterable[int]) -> tuple[list[int], list[int]]:
        if len(self._ids) > _MOST_WORDS:
            self._ids.clear()
            self._starts.clear()
        words = _WORD.findall(text)
        new = []
        try:
            ids = list(map(self._ids.__getitem__, words))
        except KeyError:
            self._learn(new := [word for word in dict.fromkeys(words) if word not in self._ids])
            ids = list(map(self._ids.__getitem__, words))
        counts = self._count_before(offsets, words, ids)
        for word in new:
            if len(word) > _LONGEST_WORD:
                del self._ids[word], self._starts[word]
        return list(chain.from_iterable(ids)), counts

    def _learn(self, words: list[str]) -> None:
        """Tokenise words in one call. In their text's order, they meet only where words end."""
        encoding = self._backend.encode("".join(words), add_special_tokens=False)
        ids, starts = encoding.ids, [start for start, _ in encoding.offsets]
        first, position = 0, 0
        for word in words:
            stop = bisect_left(starts, position + len(word), first)
            self._ids[word] = tuple(ids[first:stop])
            self._starts[word] = tuple(start - position for start in starts[first:stop])
            first, position = stop, position + len(word)

    def _count_before(
        self, offsets: Iterable[int], words: list[str], ids: Sequence[tuple[int, ...]]
    ) -> list[int]:
        positions = [0, *accumulate(map(len, words))]
        firsts = [0, *accumulate(map(len, ids))]
        counts = []
        for offset in offsets:
            at = bisect_right(positions, offset) - 1
            inside = offset - positions[at]
            counts.append(firsts[at] + (inside and bisect_left(self._starts[words[at]], inside)))
        return counts


def _keeps_words_apart(backend: Any, state: dict[str, Any]) -> bool:
    """Return whether this is BPE in which no token or rule joins a word to the space after it."""
    model, added = state["model"], state["added_tokens"]
    if model["type"] != "BPE" or model.get("dropout") or not _is_local(state["normalizer"]):
        return False
    if any(token["rstrip"] or " " in token["content"].lstrip(" ") for token in added):
        return False
    if "ByteLevel" not in repr(state["pre_tokenizer"]):
        return not model.get("ignore_merges") and not any(map(_REACHES_OVER.search, model["vocab"]))
    if backend.decoder is None:
        return False
    spaced = (token for token in model["vocab"] if "\u0120" in token[1:])  # the byte of a space
    return not any(_REACHES_OVER.search(backend.decoder.decode([token])) for token in spaced)


def _is_local(normalizer: dict[str, Any] | None) -> bool:
    """Return whether a normalizer treats a word alike wherever it stands."""
    if normalizer is None or normalizer["type"] == "NFC":
        return True
    if normalizer["type"] == "Sequence":
        return all(map(_is_local, normalizer["normalizers"]))
    return normalizer["type"] == "Replace" and normalizer["pattern"] == {"String": " "}
