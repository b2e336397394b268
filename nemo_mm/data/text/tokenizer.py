"""Tokenise rendered pieces in one call, so that typed turn and media tokens stay text."""

import hashlib
import json
import re
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from nemo_mm.data.text.render import Piece
from nemo_mm.data.text.templates import BOS, EOS, TEMPLATES
from nemo_mm.data.text.tokenizer_files import LEADING_SPACE
from nemo_mm.data.text.word_cache import WordCache, encode_whole
from nemo_mm.errors import ConfigError, DataError

MAX_TEXT_CHARACTERS = 4_000_000  # about a million tokens, and seconds of work
_CACHED_TEXTS, _CACHED_CHARACTERS = 1024, 256
ORIGINAL_SIZE = "nemo_mm_original_size"
_NEVA_TOKENS = [f"<extra_id_{number}>" for number in range(8)]
_TURN_TOKENS = {token for template in TEMPLATES.values() for token in template.special_tokens}
_MEANT_FOR_MESSAGES = re.compile(r"</?(think|tool_call|tool_response|t\d+)>|\[/?\w*TOOL\w*\]")


def add_missing_tokens(pretrained: Any, tokens: Iterable[str]) -> None:
    from tokenizers import AddedToken

    wanted = list(tokens)
    known = pretrained.get_added_vocab()
    if any(token in _NEVA_TOKENS and token not in known for token in wanted):
        wanted = _NEVA_TOKENS + wanted  # all eight, in order, get the ids that NeVA gives them
    missing = [token for token in dict.fromkeys(wanted) if token not in known]
    added = [AddedToken(token, special=True, normalized=False) for token in missing]
    pretrained.init_kwargs.setdefault(ORIGINAL_SIZE, len(pretrained))
    pretrained.add_tokens(added, special_tokens=True)


class Tokenizer:
    """Wraps a tokenizer of transformers.

    A private copy knows the protected tokens only by names that nobody can guess. The template's
    own text is rewritten to those names and a record's text is not. All else is unchanged, so
    the ids are those of one call on the whole text.
    """

    def __init__(self, pretrained: Any, markup: str, recognised: Iterable[str] = ()) -> None:
        """Protect the added tokens that occur in `markup`, but not the `recognised` ones."""
        if pretrained.eos_token_id is None:
            raise ConfigError(
                "The tokenizer has no EOS token. Name another in model.tokenizer.type."
            )
        self.pretrained = pretrained
        self.eos_id: int = pretrained.eos_token_id
        self._leading_space = " " if pretrained.init_kwargs.get(LEADING_SPACE) else ""
        self.original_size: int = pretrained.init_kwargs.get(ORIGINAL_SIZE, len(pretrained))
        """The size before we added tokens. Later ids are ours, from this run or an earlier one."""
        secret = secrets.token_hex(4)
        self.protected = protected_tokens(pretrained, markup, recognised)
        """The tokens that stay text when a record holds them."""
        self._names = {token: f"<{secret}{at}>" for at, token in enumerate(self.protected)}
        stand_ins = {
            BOS: self._names.get(pretrained.bos_token, ""),
            EOS: self._names[pretrained.eos_token],
        }
        self._in_markup = self._names | stand_ins
        longest_first = sorted(self._in_markup, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        self._guarded_markup = _GuardedMarkup(self._pattern, self._in_markup)

    def __len__(self) -> int:
        return len(self.pretrained)

    def token_id(self, token: str) -> int:
        return self.pretrained.convert_tokens_to_ids(token)

    def fingerprint(self) -> str:
        backend = self.pretrained.backend_tokenizer
        # A processor's call leaves its options here, and only the rank that indexes makes one.
        backend.no_padding()
        backend.no_truncation()
        state = [backend.to_str(), self.protected, self._leading_space]
        ends = [self.pretrained.bos_token, self.pretrained.eos_token]
        return hashlib.sha256(repr(state + ends).encode()).hexdigest()

    def encode(
        self, pieces: Sequence[Piece], counts: Sequence[int] = (), continues: bool = False
    ) -> tuple[list[int], list[int]]:
        """Return the ids, and for each of `counts` how many tokens start in that many pieces.

        With `continues`, the text does not open a sequence, so it gets no leading space.
        """
        opening = self._in_markup[EOS] if continues else self._leading_space
        guarded = self._guarded_markup
        texts = [
            opening,
            *[p.text if p.typed else guarded[p.text] for p in pieces],
        ]
        text = "".join(texts)
        if len(text) > MAX_TEXT_CHARACTERS:
            raise DataError(
                f"the text is over the limit of {MAX_TEXT_CHARACTERS:,} characters; split it"
            )
        ends = list(accumulate(map(len, texts)))
        # A leading space belongs to the first piece that has any text.
        offsets = [ends[count] if ends[count] > len(opening) else 0 for count in counts]
        try:
            ids, bounds = self.backend(text, offsets)
        except (TypeError, UnicodeError) as error:
            raise DataError(
                "the text holds half of a surrogate pair, which is not Unicode"
            ) from error
        if continues:
            return ids[1:], [max(bound - 1, 0) for bound in bounds]
        return ids, bounds

    def decode(self, ids: Sequence[int]) -> str:
        return self.pretrained.backend_tokenizer.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def backend(self) -> Callable[[str, Iterable[int]], tuple[list[int], list[int]]]:
        """Return the private copy's encoder. A warm start never asks for it, and saves the copy."""
        from tokenizers import Tokenizer as Backend

        state = json.loads(self.pretrained.backend_tokenizer.to_str())
        rename_tokens(state, self._names)
        # Post-processors trim offsets, and the other two would change the length.
        state.update(post_processor=None, truncation=None, padding=None)
        backend = Backend.from_str(json.dumps(state))
        cache = WordCache.fitting(backend, state)
        return cache.encode if cache else partial(encode_whole, backend)

    def holds_protected(self, text: str) -> str | None:
        """Return the first protected token in a text."""
        return found[0] if (found := self._pattern.search(text)) else None


class _GuardedMarkup(dict[str, str]):
    """Maps a template's text to the same with the tokens' private names, and keeps short ones."""

    def __init__(self, pattern: re.Pattern[str], names: dict[str, str]) -> None:
        self._pattern, self._names = pattern, names

    def __missing__(self, markup: str) -> str:
        guarded = self._pattern.sub(lambda match: self._names[match[0]], markup)
        # A Jinja template's text holds the record's too, so not all can be kept.
        if len(markup) <= _CACHED_CHARACTERS and len(self) < _CACHED_TEXTS:
            self[markup] = guarded
        return guarded


def protected_tokens(pretrained: Any, markup: str, recognised: Iterable[str]) -> list[str]:
    """Return the added tokens that only a template may write."""
    always = {pretrained.bos_token, pretrained.eos_token, pretrained.pad_token}
    always |= {*_TURN_TOKENS, *_NEVA_TOKENS}
    recognised = {*recognised, *map(str, getattr(pretrained, "extra_special_tokens", None) or ())}
    protected = []
    for added in pretrained.added_tokens_decoder.values():
        token = added.content
        if token in always:
            protected.append(token)
        elif not _MEANT_FOR_MESSAGES.fullmatch(token):
            is_markup = token in markup and (added.special or token.startswith(("<", "[")))
            if is_markup or (added.special and token not in recognised):
                protected.append(token)
    return sorted(protected)


def rename_tokens(state: dict[str, Any], names: dict[str, str]) -> None:
    """Rename tokens in a tokenizer's JSON state.

    Special tokens may stand in the model's own vocabulary too, where text could reach them.
    """
    for token in state["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    model = state["model"]
    vocabulary = model["vocab"]
    if isinstance(vocabulary, list):
        model["vocab"] = [[names.get(token, token), score] for token, score in vocabulary]
    else:
        model["vocab"] = {names.get(token, token): number for token, number in vocabulary.items()}
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [
            pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])
        ]
