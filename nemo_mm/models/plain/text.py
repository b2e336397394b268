"""Make the samples of a model on the plain route, which may be an encoder-decoder."""

from dataclasses import replace
from itertools import dropwhile
from typing import Any

import numpy as np

from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import Vocabulary
from nemo_mm.data import pairs
from nemo_mm.data.conversation import Conversation, LeftOutError
from nemo_mm.data.processor import Processor
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.sample import IGNORE_INDEX, Ids, MediaItem, Sample
from nemo_mm.data.text.jinja.renderer import JinjaRenderer
from nemo_mm.data.text.render import Turn
from nemo_mm.data.text.templates import Template
from nemo_mm.errors import ConfigError, DataError
from nemo_mm.models.plain.module import can_grow, skeleton_of
from nemo_mm.models.plain.settings import refusal

BARE = Template(name="seq2seq", system="{content}\n\n", answer="\n{content}", separator="\n")
"""An encoder reads a question as it stands, after any system text and earlier rounds."""


class PlainProcessor(Processor):
    def vocabulary(self, model: ModelConfig) -> Vocabulary:
        """Return the model's own rows, and one for each new token that finds no spare row."""
        rows, tokenizer = self.spec.decoder.vocab_size, self.tokenizer
        # A published tokenizer may know a few tokens that its model has no rows for.
        size = max(rows, len(tokenizer)) if len(tokenizer) > tokenizer.original_size else rows
        if trained := super().vocabulary(model).trained_ids:
            remedy = "Train the language model in full"
            raise self._refusal(trained[0], "cannot train one row of a frozen embedding", remedy)
        if size > rows and not can_grow(self.spec, size):
            raise self._refusal(size - 1, "cannot grow its vocabulary", "Use its spare tokens")
        return Vocabulary(size=size, multiple=1)

    def _refusal(self, token: int, reason: str, remedy: str) -> ConfigError:
        return refusal(
            f"The new token {self.tokenizer.pretrained.convert_ids_to_tokens(token)}",
            type(skeleton_of(self.spec).model).__name__,
            reason,
            f"{remedy}, or add no token: choose a model.data.conv_template such as auto or v1, and "
            "leave out model.tokenizer.additional_special_tokens and reward_token=special",
        )


class Seq2SeqProcessor(PlainProcessor):
    """A sample is the encoder's tokens and then the answer, all of which is trained.

    So the model finds the border between the two at the first target. Each side may have
    `encoder_seq_length` tokens.
    """

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"encoder": [self._ends("text"), self._ends("text_target")]}

    def exports_template(self) -> bool:
        return self.template.name != BARE.name

    def adapt(self, conversation: Conversation, stats: ReadStats) -> list[Conversation]:
        """Give each trained answer a sample, in which the encoder reads all that came before."""
        adapted = super().adapt(conversation, stats)
        if conversation.for_rewards:
            return adapted
        if conversation.raw or len(conversation.response) != 1 or self.supervision.mask_history:
            return adapted
        return [part for whole in adapted for part in _by_answer(whole)]

    def prompt(self, conversation: Conversation, media: list[MediaItem]) -> Sample:
        tokens, _ = self._source(self._render_prompt(conversation), conversation, None)
        return Sample(tokens, np.full_like(tokens, IGNORE_INDEX))

    def sample(self, conversation: Conversation, media: list[MediaItem]) -> Sample:
        if conversation.for_rewards:
            return self._prompt_with_record(conversation, media)
        if not conversation.prompt:
            raise DataError("an encoder-decoder model needs a prompt and an answer, not one text")
        is_pair, limits = len(conversation.response) == 2, self.settings.pair_limits
        is_limited = is_pair or conversation.is_desirable is not None
        prompt, branches = self._renderer_for(conversation).render_pair(conversation)
        source, was_cut = self._source(
            prompt, conversation, limits.max_prompt_length if is_limited else None
        )
        limit = self.settings.encoder_seq_length
        limit = min(limit, limits.max_completion_length or limit) if is_limited else limit
        sides = [
            Sample(
                np.append(source, answer[:limit]),
                np.append(np.full_like(source, IGNORE_INDEX), answer[:limit]),
                was_cut=was_cut or len(answer) > limit,
            )
            for answer in (self._answer(turns, conversation) for turns in branches)
        ]
        if not is_pair:
            return replace(sides[0], ratings=[conversation.is_desirable] if is_limited else [])
        return replace(pairs.join_sides(sides, shared=len(source)), ratings=conversation.ratings)

    def _source(
        self, turns: list[Turn], conversation: Conversation, keep_last: int | None
    ) -> tuple[Ids, bool]:
        """Return the encoder's tokens, and whether they were cut. The tokenizer's marks stay."""
        start, end = self._ends("text") if self._adds_marks(conversation) else ([], [])
        whole, marks = self._tokenise(turns).tokens.tolist(), len(start) + len(end)
        kept = whole[-max(keep_last - marks, 1) :] if keep_last else whole
        kept = kept[: max(self.settings.encoder_seq_length - marks, 1)]
        if not (tokens := [*start, *kept, *end]):
            raise DataError("the prompt is empty")
        return np.array(tokens, np.int64), len(kept) < len(whole)

    def _answer(self, turns: list[Turn], conversation: Conversation) -> Ids:
        if len(turns) > 1:
            raise DataError("an encoder-decoder model takes one answer for each side of a pair")
        if turns[0].is_untrained:
            raise LeftOutError("nothing to learn: no answer is left")
        # The space that parts an answer from its question has no place in the decoder.
        pieces = dropwhile(lambda p: not p.typed and not p.text.strip(), turns[0].target)
        tokens = self._tokenise([Turn([], list(pieces))]).tokens.tolist()
        start, end = self._ends("text_target") if self._adds_marks(conversation) else ([], [])
        has_end = bool(tokens) and tokens[-1] in self.stop_ids()
        return np.array([*start, *tokens, *([] if has_end else end or [self.tokenizer.eos_id])])

    def _adds_marks(self, conversation: Conversation) -> bool:
        """Return whether the tokenizer's marks are added. A chat template writes its own."""
        return conversation.raw or not isinstance(self.renderer, JinjaRenderer)

    def _ends(self, side: str) -> tuple[list[int], list[int]]:
        """Return the ids that the tokenizer puts before and after a `text` or a `text_target`."""
        known = vars(self).setdefault("_known_ends", {})
        if side not in known:
            marked = self.tokenizer.pretrained(**{side: "a"}, return_special_tokens_mask=True)
            ids, is_mark = marked["input_ids"], marked["special_tokens_mask"]
            known[side] = ids[: is_mark.index(0)], ids[len(ids) - is_mark[::-1].index(0) :]
        return known[side]


def _by_answer(conversation: Conversation) -> list[Conversation]:
    messages = [*conversation.prompt, *conversation.response]
    trained = [at for at in range(1, len(messages), 2) if messages[at].trained]
    parts = [replace(conversation, prompt=messages[:at], response=[messages[at]]) for at in trained]
    return parts or [conversation]
