"""Tokenise rendered pieces in one call, so that typed turn and media tokens stay text."""

import hashlib
import json
import re
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from nemo_mm.data.text.render import Piece
from nemo_mm.data.text.templates import BOS, EOS, TEMPLATES
from nemo_mm.data.text.tokenizer_files import LEADING_SPACE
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
        self.protected = _protected_tokens(pretrained, markup, set(recognised))
        """The tokens that stay text when a record holds them."""
        self._names = {token: f"<{secret}{at}>" for at, token in enumerate(self.protected)}
        stand_ins = {
            BOS: self._names.get(pretrained.bos_token, ""),
            EOS: self._names[pretrained.eos_token],
        }
        self._in_markup = self._names | stand_ins
        longest_first = sorted(self._in_markup, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)))
        self._guarded_markup: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self.pretrained)

    def token_id(self, token: str) -> int:
        return self.pretrained.convert_tokens_to_ids(token)

    def fingerprint(self) -> str:
        state = [self.pretrained.backend_tokenizer.to_str(), self.protected, self._leading_space]
        ends = [self.pretrained.bos_token, self.pretrained.eos_token]
        return hashlib.sha256(repr(state + ends).encode()).hexdigest()

    def encode(
        self, pieces: Sequence[Piece], continues: bool = False
    ) -> tuple[list[int], list[int]]:
        """Return the ids, and for each piece and the end how many tokens start before it.

        With `continues`, the text does not open a sequence, so it gets no leading space.
        """
        opening = self._in_markup[EOS] if continues else self._leading_space
        texts = [opening, *(p.text if p.typed else self._guard(p.text) for p in pieces)]
        if sum(map(len, texts)) > MAX_TEXT_CHARACTERS:
            raise DataError(
                f"the text is over the limit of {MAX_TEXT_CHARACTERS:,} characters; split it"
            )
        try:
            encoding = self.backend.encode("".join(texts), add_special_tokens=False)
        except (TypeError, UnicodeError) as error:
            raise DataError(
                "the text holds half of a surrogate pair, which is not Unicode"
            ) from error
        starts = [start for start, _ in encoding.offsets[continues:]]
        bounds = [bisect_left(starts, offset) for offset in accumulate(map(len, texts))]
        return encoding.ids[continues:], [0, *bounds[1:]]

    def decode(self, ids: Sequence[int]) -> str:
        return self.pretrained.backend_tokenizer.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def backend(self) -> Any:
        """Return the private copy. It is made on first use, which a warm start never reaches."""
        from tokenizers import Tokenizer as Backend

        state = json.loads(self.pretrained.backend_tokenizer.to_str())
        rename_tokens(state, self._names)
        # Post-processors trim offsets, and the other two would change the length.
        state.update(post_processor=None, truncation=None, padding=None)
        return Backend.from_str(json.dumps(state))

    def holds_protected(self, text: str) -> str | None:
        """Return the first protected token in a text."""
        return found[0] if (found := self._pattern.search(text)) else None

    def _guard(self, markup: str) -> str:
        if (guarded := self._guarded_markup.get(markup)) is None:
            guarded = self._pattern.sub(lambda match: self._in_markup[match[0]], markup)
            # A Jinja template's text holds the record's too, so not all can be kept.
            if len(markup) <= _CACHED_CHARACTERS and len(self._guarded_markup) < _CACHED_TEXTS:
                self._guarded_markup[markup] = guarded
        return guarded


def _protected_tokens(pretrained: Any, markup: str, recognised: set[str]) -> list[str]:
    always = {pretrained.bos_token, pretrained.eos_token, pretrained.pad_token}
    always |= {*_TURN_TOKENS, *_NEVA_TOKENS}
    recognised |= set(map(str, getattr(pretrained, "extra_special_tokens", None) or ()))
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
