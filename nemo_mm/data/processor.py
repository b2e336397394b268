"""Turn a conversation into a sample: render, tokenise, expand media, label and truncate."""

from dataclasses import asdict, fields, replace
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.model_spec import ModelSpec, Vocabulary
from nemo_mm.config.preference_schema import PairLimits
from nemo_mm.data import pairs
from nemo_mm.data.conversation import Conversation, LeftOutError, Message
from nemo_mm.data.groups import store_record
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.media.processor import MediaProcessor
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.remote.paths import AnyPath
from nemo_mm.data.sample import (
    IGNORE_INDEX,
    Ids,
    MediaItem,
    PlaceholderSpan,
    Sample,
    by_placeholder,
)
from nemo_mm.data.text.jinja.fitting import Fitter
from nemo_mm.data.text.jinja.renderer import JinjaRenderer, markup_of
from nemo_mm.data.text.raw_text import RawRenderer
from nemo_mm.data.text.render import PLACEHOLDER, Piece, Renderer, Turn, expand_media
from nemo_mm.data.text.templates import JinjaTemplate, Template
from nemo_mm.data.text.time_tokens import time_tokens
from nemo_mm.data.text.tokenizer import Tokenizer, add_missing_tokens, protected_tokens
from nemo_mm.data.text.truncation import Supervision
from nemo_mm.errors import ConfigError
from nemo_mm.utils.code_identity import code_identity


class _Tokenised(NamedTuple):
    tokens: Ids
    turns: list[tuple[int, int]]  # lengths of source and target
    media_runs: list[tuple[Piece, int]]  # each with its first position
    untrained: set[int]  # the numbers of the turns whose answers stay out of the loss


class Processor:
    """Prepares both training samples and prompts for generation."""

    def __init__(
        self,
        model: ModelConfig,
        spec: ModelSpec,
        media: MediaProcessor,
        pretrained: Any,
        template: Template,
    ) -> None:
        data = model.data
        self.settings, self.spec, self.media, self.template = model, spec, media, template
        media.use_tokenizer(pretrained)
        is_scored_at_tokens = spec.scores and model.reward.reward_token == "special"
        extra = [
            *(model.tokenizer.additional_special_tokens or ()),
            *time_tokens(media.num_time_tokens),
            *(pairs.REWARD_TOKENS if is_scored_at_tokens else ()),
        ]
        add_missing_tokens(pretrained, [*media.special_tokens, *template.special_tokens, *extra])
        self._set_up_text(pretrained, extra)
        proportional = data.truncation == "proportional"
        self.supervision = Supervision(
            limit=model.encoder_seq_length + (not proportional),  # NeVA's shift takes one more
            eos_id=self.tokenizer.eos_id,
            proportional=proportional,
            train_on_prompt=data.train_on_prompt,
            mask_history=data.mask_history,
            efficient_eos=template.efficient_eos,
        )
        self._eod_mask_loss, self._extra_tokens = data.eod_mask_loss, extra
        if data.use_audio_in_video and "audio" not in media.kinds:
            raise ConfigError(
                "model.data.use_audio_in_video needs a model with an audio encoder. Add one with "
                "model.mm_cfg.audio_encoder.from_pretrained, or remove the key."
            )
        # Settings under which no image can be laid out are refused at once.
        if spec.tower and not spec.published:
            height, width = spec.tower.crop_size
            media.layout(MediaItem("image", None, 1, height, width))

    def _set_up_text(self, pretrained: Any, extra: list[str]) -> None:
        """Build the tokenizer, which protects the template's tokens, and the renderers."""
        data, template = self.settings.data, self.template
        own = " ".join([*self.media.special_tokens, *template.special_tokens])
        self.renderer: Renderer | JinjaRenderer
        self._fitter: Renderer | Fitter
        if isinstance(template, JinjaTemplate):
            plain, markup = markup_of(template, pretrained)
            self.tokenizer = Tokenizer(pretrained, markup + own, extra)
            protected = self.tokenizer.protected
            rare = sorted({*protected} - {*protected_tokens(pretrained, plain + own, extra)})
            self.renderer = JinjaRenderer(
                template, data, pretrained, protected, self.media.spellings
            )
            self._fitter = Fitter(self.renderer, not (data.mask_history or self.spec.scores), rare)
        else:
            patterns = [value for value in asdict(template).values() if isinstance(value, str)]
            self.tokenizer = Tokenizer(pretrained, " ".join([*patterns, own]), extra)
            self._fitter = self.renderer = Renderer(
                template, data.tool_format, data.enable_thinking, data.sep_image_conv_front
            )
        ends = {pretrained.eos_token, *map(str.strip, self.renderer.stop_texts())}
        self._raw = RawRenderer(
            adds_eos=template.layout != "document",
            parses_special_tokens=data.parse_special_tokens,
            ends=tuple(sorted(filter(None, ends))),
        )

    def library(self, folders: SourceOptions, home: AnyPath) -> MediaLibrary:
        sampler = self.settings.reward.sample_type if self.spec.scores else None
        return MediaLibrary(self.settings.data, self.media, folders, home, sampler)

    def identity(self) -> dict[str, Any]:
        """Return all that decides which samples come out."""
        model, spec = self.settings, self.spec
        return {
            "tokenizer": self.tokenizer.fingerprint(),
            "renderer": [self.renderer.identity(), asdict(self._raw)],
            "supervision": [asdict(self.supervision), self._eod_mask_loss],
            "media": [self.media.layout_key(), self.media.kinds, self.media.needs_size],
            "code": [code_identity(type(self)), code_identity(type(self.media))],
            "pairs": [getattr(model.pair_limits, option.name) for option in fields(PairLimits)],
            "prompts": model.completion_room,
            "reward": spec.scores and replace(model.reward, loss_type="btt"),
        }

    def exports_template(self) -> bool:
        """Return whether an export's tokenizer needs a chat template to write what we did."""
        return True

    def stop_ids(self) -> set[int]:
        """Return the ids of the tokens that end an answer."""
        ends = (
            self.tokenizer.encode([Piece(text)], continues=True)[0]
            for text in self.renderer.stop_texts()
        )
        return {self.tokenizer.eos_id, *(ids[-1] for ids in ends if ids)}

    def vocabulary(self, model: ModelConfig) -> Vocabulary:
        turn_tokens = self.template.special_tokens if self.supervision.train_on_prompt else ()
        targets = {
            *(() if self.spec.scores else self.stop_ids()),
            *map(self.tokenizer.token_id, [*self._extra_tokens, *turn_tokens]),
        }
        new_targets = sorted(token for token in targets if token >= self.tokenizer.original_size)
        return Vocabulary(
            size=max(
                self.spec.decoder.vocab_size,
                self._rows_for_tokens(),
                model.override_vocab_size or 0,
            ),
            multiple=model.make_vocab_size_divisible_by,
            trained_ids=tuple(new_targets) if "llm" not in self.spec.trained_parts(model) else (),
        )

    def _rows_for_tokens(self) -> int:
        """Count the tokens that need a vocab row.

        InternVL3's last token is its placeholder for videos, which was published without a row,
        since the processor replaces it. A new row would change the loss and the model's shape.
        """
        size, video = len(self.tokenizer), self.media.spellings.get("video")
        is_last = video and self.tokenizer.pretrained.get_added_vocab().get(video) == size - 1
        is_published = size == self.tokenizer.original_size == self.spec.decoder.vocab_size + 1
        return size - 1 if is_last and is_published else size

    def adapt(self, conversation: Conversation, stats: ReadStats) -> list[Conversation]:
        """Fit a conversation to the template, and return one conversation for each sample."""
        if conversation.for_rewards:  # the template only has to hold the prompt
            answered = replace(conversation, response=[Message("assistant", "An answer.")])
            self._fitter.adapt(answered, stats)
            return [conversation]
        if not conversation.raw:
            return self._fitter.adapt(conversation, stats)
        if not self._raw.parses_special_tokens:
            self._warn_of_special_tokens(conversation, stats)
        return [conversation]

    def _warn_of_special_tokens(self, conversation: Conversation, stats: ReadStats) -> None:
        for message in [*conversation.prompt, *conversation.response]:
            if self.tokenizer.holds_protected(PLACEHOLDER.sub(" ", message.content)):
                stats.warnings[
                    "A plain text holds special tokens, which stay ordinary text. If a chat "
                    "template has rendered it, set model.data.parse_special_tokens=true."
                ] += 1
                return

    def render(self, conversation: Conversation, media: list[MediaItem]) -> list[Turn]:
        """Render the training text. A pair's two sides follow its prompt, one after the other."""
        if conversation.for_rewards:
            return self._with_media(self._render_prompt(conversation), media)
        if conversation.compares_videos:
            first = media[: len(by_placeholder(media)[0])]
            return self._with_media(self._render_prompt(conversation), first)
        if len(conversation.response) == 1 and conversation.is_desirable is None:
            return self._with_media(self._renderer_for(conversation).render(conversation), media)
        prompt, sides = self._renderer_for(conversation).render_pair(conversation)
        history = [turn.untrained() for turn in self._with_media(prompt, media)]
        return [*history, *chain(*sides)]

    def _renderer_for(self, conversation: Conversation) -> Renderer | JinjaRenderer | RawRenderer:
        return self._raw if conversation.raw else self.renderer

    def _render_prompt(self, conversation: Conversation) -> list[Turn]:
        is_raw = conversation.raw or self.template.layout == "document"
        return (self._raw if is_raw else self.renderer).render_prompt(conversation)

    def sample(self, conversation: Conversation, media: list[MediaItem]) -> Sample:
        if conversation.for_rewards:
            return self._prompt_with_record(conversation, media)
        if conversation.compares_videos:
            videos = ([media[at] for at in group] for group in by_placeholder(media))
            sides = [self.for_scoring(conversation, video) for video in videos]
            return replace(pairs.join_sides(sides, shared=0), ratings=conversation.ratings)
        if self.spec.scores and len(conversation.response) == 1:
            return self.for_scoring(conversation, media)
        if conversation.is_desirable is not None:
            (side,), _ = self._sides(conversation, media)
            return replace(side, ratings=[conversation.is_desirable])
        if len(conversation.response) == 2:
            return replace(self._pair(conversation, media), ratings=conversation.ratings)
        whole = self._tokenise(self.render(conversation, media))
        tokens, labels, kept = self.supervision.apply(whole.tokens, whole.turns, whole.untrained)
        placeholders = self._place_media(whole, kept, labels)
        if self._eod_mask_loss:
            labels[1:][tokens[:-1] == self.tokenizer.eos_id] = IGNORE_INDEX
        sample = Sample(tokens, labels, media, placeholders, was_cut=len(kept) < len(whole.tokens))
        if not sample.target_count:
            raise LeftOutError(self._too_long("nothing to learn: no answer is left", whole))
        return sample

    def prompt(self, conversation: Conversation, media: list[MediaItem]) -> Sample:
        """Return the tokens that generation continues."""
        whole = self._tokenise(self._with_media(self._render_prompt(conversation), media))
        labels = np.full_like(whole.tokens, IGNORE_INDEX)
        placeholders = self._place_media(whole, np.arange(len(labels)), labels)
        return Sample(whole.tokens, labels, media, placeholders)

    def _prompt_with_record(self, conversation: Conversation, media: list[MediaItem]) -> Sample:
        sample, model = self.prompt(conversation, media), self.settings
        if len(sample.tokens) + model.completion_room > model.encoder_seq_length:
            raise LeftOutError(
                f"a prompt of {len(sample.tokens)} tokens and a completion of up to "
                f"{model.completion_room} exceed model.encoder_seq_length="
                f"{model.encoder_seq_length}"
            )
        return replace(sample, record=store_record(conversation))

    def for_scoring(self, conversation: Conversation, media: list[MediaItem]) -> Sample:
        """Return one input of a reward model: a question with its answer, or with none."""
        if conversation.response:
            first = replace(conversation, response=conversation.response[:1])
            return self._scored(self._sides(first, media)[0][0])
        sample = self.prompt(conversation, media)
        limit = self.settings.encoder_seq_length
        if len(sample.tokens) > limit:
            raise LeftOutError(
                f"{len(sample.tokens)} tokens exceed model.encoder_seq_length={limit}"
            )
        return self._scored(sample)

    def _scored(self, sample: Sample) -> Sample:
        reward_ids = [self.tokenizer.token_id(token) for token in pairs.REWARD_TOKENS]
        return pairs.mark_scored_tokens(sample, self.settings.reward.reward_token, reward_ids)

    def _pair(self, conversation: Conversation, media: list[MediaItem]) -> Sample:
        sides, shared = self._sides(conversation, media)
        if self.spec.scores:
            sides = [self._scored(side) for side in sides]
            if self.settings.reward.reward_token != "last":  # the others read the prompt too
                shared = 0
        if not self.settings.pair_limits.shared_prompts:
            shared = 0
        return pairs.join_sides(sides, shared=shared)

    def _sides(
        self, conversation: Conversation, media: list[MediaItem]
    ) -> tuple[list[Sample], int]:
        """Return chosen and rejected, each with the prompt, and their shared prefix's length."""
        prompt, branches = self._renderer_for(conversation).render_pair(conversation)
        whole = self._tokenise(self._with_media(prompt, media))
        rules = self.supervision
        limits = self.settings.pair_limits
        answers = [self._side(turns) for turns in branches]
        cut = [
            pairs.truncate_side(np.arange(len(whole.tokens)), answer, limits) for answer in answers
        ]
        if max(len(kept) + len(answer) for kept, answer in cut) > rules.limit:
            kept, shortened = rules.cut_pair(
                min((kept for kept, _ in cut), key=len), [a for _, a in cut]
            )
            cut = [(kept, answer) for answer in shortened]
        sides = []
        for (kept, answer), original in zip(cut, answers, strict=True):
            tokens = np.append(whole.tokens[kept], answer[:, 0])
            labels = np.append(np.full_like(kept, IGNORE_INDEX), answer[:, 1])
            was_cut = len(tokens) < len(whole.tokens) + len(original)
            sides.append(
                Sample(
                    tokens, labels, media, self._place_media(whole, kept, labels), was_cut=was_cut
                )
            )
            if not sides[-1].target_count:
                raise LeftOutError(self._too_long("nothing to learn: no answer is left", whole))
        return sides, len(cut[0][0]) if np.array_equal(cut[0][0], cut[-1][0]) else 0

    def _side(self, turns: list[Turn]) -> Ids:
        """Return what follows a pair's prompt, as one row for each token: its id and its label."""
        side = self._tokenise(turns, continues=True)
        return np.column_stack(self.supervision.label_side(side.tokens, side.turns, side.untrained))

    def _with_media(self, turns: list[Turn], media: list[MediaItem]) -> list[Turn]:
        blocks = [
            (
                media[group[0]].kind,
                [
                    piece if piece.typed else piece._replace(media_index=at)
                    for at in group
                    for piece in self.media.layout(media[at]).pieces
                ],
            )
            for group in by_placeholder(media)
        ]
        return expand_media(turns, blocks) if blocks else turns

    def _tokenise(self, turns: list[Turn], continues: bool = False) -> _Tokenised:
        """Tokenise turns. A run of equal media tokens is encoded once, and then repeated."""
        pieces = [piece for turn in turns for side in turn for piece in side]
        side_ends = list(accumulate([len(side) for turn in turns for side in turn]))
        media = [(p, at + 1) for at, p in enumerate(pieces) if p.media_index is not None and p.text]
        ids, bounds = self.tokenizer.encode(
            pieces, [*side_ends, *(end for _, end in media)], continues
        )
        compact, repeats = np.array(ids, np.int64), np.ones(len(ids), np.int64)
        runs = [(p, end - 1) for (p, _), end in zip(media, bounds[len(side_ends) :], strict=True)]
        zeroes_patches = self.template.zero_patch_id and not self.spec.published
        for piece, position in runs:
            repeats[position] = piece.repeat
            if zeroes_patches and piece.text == self.spec.marks.patch:
                compact[position] = 0
        moved = [0, *repeats.cumsum().tolist()]
        lengths = [moved[b] - moved[a] for a, b in pairwise([0, *bounds[: len(side_ends)]])]
        return _Tokenised(
            compact.repeat(repeats),
            list(zip(lengths[::2], lengths[1::2], strict=True)),
            [(piece, moved[position]) for piece, position in runs if piece.repeat],
            {at for at, turn in enumerate(turns) if turn.is_untrained},
        )

    def _place_media(self, whole: _Tokenised, kept: Ids, labels: Ids) -> list[PlaceholderSpan]:
        """Find the media blocks among the kept tokens, and take their labels away."""
        placeholders: list[PlaceholderSpan] = []
        for piece, position in whole.media_runs:
            assert piece.media_index is not None
            start, stop = kept.searchsorted([position, position + piece.repeat]).tolist()
            if stop - start < piece.repeat:
                raise LeftOutError(self._too_long("a media block would be cut", whole))
            labels[start:stop] = IGNORE_INDEX
            if not piece.overwritten:
                continue
            if (
                placeholders
                and placeholders[-1].media_index == piece.media_index
                and placeholders[-1].start + placeholders[-1].length == start
            ):
                start = placeholders.pop().start
            placeholders.append(PlaceholderSpan(piece.media_index, start, stop - start))
        return placeholders

    def _too_long(self, cause: str, whole: _Tokenised) -> str:
        limit = self.supervision.limit - (not self.supervision.proportional)
        if len(whole.tokens) <= limit:
            limits = self.settings.pair_limits
            is_limited = limits.max_prompt_length or limits.max_length
            key = f"model.{self.settings.objective}"
            return f"{cause} by the limits in {key}" if is_limited else cause
        return f"{cause}: {len(whole.tokens)} tokens exceed model.encoder_seq_length={limit}"
