"""Conversation to sample: render, tokenise, expand media, label and cut."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nemo_mm.config.architecture import Architecture
from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.config.vocabulary import Vocabulary
from nemo_mm.data import pairs
from nemo_mm.data.conversation import Conversation, LeftOutError
from nemo_mm.data.media.library import MediaLibrary
from nemo_mm.data.media_tokens import media_block, media_tokens
from nemo_mm.data.plugins import import_plugin
from nemo_mm.data.sample import IGNORED, Ids, Medium, Sample, Slot
from nemo_mm.data.text import auto_template
from nemo_mm.data.text.render import Piece, Renderer, Turn, expand_media
from nemo_mm.data.text.template_choice import choose_template
from nemo_mm.data.text.templates import CONTENT, Template
from nemo_mm.data.text.time_tokens import time_tokens
from nemo_mm.data.text.tokenizer import Tokenizer, add_missing_tokens
from nemo_mm.data.text.tokenizer_files import load_tokenizer
from nemo_mm.data.text.truncation import Supervision


class _Tokenised(NamedTuple):
    tokens: Ids
    turns: list[tuple[int, int]]  # lengths of source and target
    media_runs: list[tuple[Piece, int]]  # each with its first position


class Processor:
    """The same object prepares training samples and prompts for generation."""

    def __init__(
        self, model: ModelConfig, architecture: Architecture, pretrained: Any, template: Template
    ) -> None:
        data, lita = model.data, architecture.lita
        self.settings, self.architecture, self.template = model, architecture, template
        is_scored_at_tokens = architecture.scores and model.reward.reward_token == "special"
        extra = [
            *(model.tokenizer.additional_special_tokens or ()),
            *time_tokens(lita.time_tokens if lita else 0),
            *(pairs.REWARD_TOKENS if is_scored_at_tokens else ()),
        ]
        media = media_tokens(architecture)
        add_missing_tokens(pretrained, [*media, *template.special_tokens, *extra])
        markup = [value for value in asdict(template).values() if isinstance(value, str)]
        self.tokenizer = Tokenizer(
            pretrained, " ".join([*markup, *media, *template.special_tokens]), extra
        )
        self.renderer = Renderer(
            template, data.tool_format, data.enable_thinking, data.sep_image_conv_front
        )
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
        if tower := architecture.tower:  # refuses blocks that cannot be laid out
            media_block(architecture, 0, Medium("image", None, 1, *tower.crop_size))

    @classmethod
    def from_config(cls, model: ModelConfig, architecture: Architecture) -> "Processor":
        for plugin in model.data.plugins or ():
            import_plugin(plugin)
        pretrained = load_tokenizer(model.tokenizer, architecture.tokenizer)
        return cls(
            model, architecture, pretrained, choose_template(model, architecture, pretrained)
        )

    def library(self, folders: SourceOptions, home: Path) -> MediaLibrary:
        return MediaLibrary(self.settings, self.architecture, folders, home)

    def identity(self) -> dict[str, Any]:
        """All that decides which samples come out."""
        model, architecture, tower = self.settings, self.architecture, self.architecture.tower
        limits = ("max_prompt_length", "max_completion_length", "max_length", "truncation_mode")
        return {
            "tokenizer": self.tokenizer.fingerprint(),
            "chat_template": self.template.name == "auto"
            and self.tokenizer.pretrained.chat_template,
            "renderer": asdict(self.renderer),
            "supervision": [asdict(self.supervision), self._eod_mask_loss],
            "media": [architecture.marks, architecture.lita, architecture.audio],
            "grid": tower
            and [
                tower.image_size,
                tower.patch_dim,
                tower.class_token_length * tower.keeps_class_token,
            ],
            "merged_side": architecture.projector.merged_side,
            "pairs": [getattr(model.dpo, name) for name in (*limits, "shared_prompts")],
            "reward": architecture.scores and replace(model.reward, loss_type="btt"),
        }

    def stop_ids(self) -> set[int]:
        """The tokens that end an answer."""
        ids, _ = self.tokenizer.encode([Piece(self.template.answer.partition(CONTENT)[2])], True)
        return {self.tokenizer.eos_id, *ids[-1:]}

    def vocabulary(self, model: ModelConfig) -> Vocabulary:
        turn_tokens = self.template.special_tokens if self.supervision.train_on_prompt else ()
        targets = {
            *(() if self.architecture.scores else self.stop_ids()),
            *map(self.tokenizer.token_id, [*self._extra_tokens, *turn_tokens]),
        }
        new_targets = sorted(token for token in targets if token >= self.tokenizer.original_size)
        return Vocabulary(
            size=max(
                self.architecture.decoder.vocab_size,
                len(self.tokenizer),
                model.override_vocab_size or 0,
            ),
            multiple=model.make_vocab_size_divisible_by,
            trained_ids=tuple(new_targets)
            if "llm" not in self.architecture.trained_parts(model)
            else (),
        )

    def render(self, conversation: Conversation, media: list[Medium]) -> list[Turn]:
        """The training text. For a pair, the two answers follow as turns without a source."""
        if conversation.compares_videos:
            return self._with_media(self.renderer.render_prompt(conversation), media[:1])
        if len(conversation.response) == 1:
            return self._with_media(self.renderer.render(conversation), media)
        prompt, answers = self.renderer.render_pair(conversation)
        return [*self._with_media(prompt, media), *(Turn([], answer) for answer in answers)]

    def sample(self, conversation: Conversation, media: list[Medium]) -> Sample:
        if conversation.compares_videos:
            sides = [self.for_scoring(conversation, [medium]) for medium in media]
            return replace(pairs.join_sides(sides, shared=0), ratings=conversation.ratings)
        if self.template.name == "auto" and not conversation.raw:
            single = replace(conversation, response=conversation.response[:1])
            auto_template.check(self.renderer, self.tokenizer.pretrained, single)
        turns = self.render(conversation, media)
        if len(conversation.response) == 2:
            return replace(self._pair(turns, media), ratings=conversation.ratings)
        whole = self._tokenise(turns)
        tokens, labels, kept = self.supervision.apply(whole.tokens, whole.turns)
        slots = self._place_media(whole, kept, labels)
        if self._eod_mask_loss:
            labels[1:][tokens[:-1] == self.tokenizer.eos_id] = IGNORED
        sample = Sample(tokens, labels, media, slots, was_cut=len(kept) < len(whole.tokens))
        if not sample.target_count:
            raise LeftOutError(self._too_long("nothing to learn: no answer is left", whole))
        return sample

    def prompt(self, conversation: Conversation, media: list[Medium]) -> Sample:
        """The tokens that generation continues."""
        whole = self._tokenise(self._with_media(self.renderer.render_prompt(conversation), media))
        labels = np.full_like(whole.tokens, IGNORED)
        slots = self._place_media(whole, np.arange(len(labels)), labels)
        return Sample(whole.tokens, labels, media, slots)

    def for_scoring(self, conversation: Conversation, media: list[Medium]) -> Sample:
        """One input of a reward model: a question with its answer, or with none."""
        if conversation.response:
            twice = replace(conversation, response=conversation.response[:1] * 2)
            return self._scored(self._sides(self.render(twice, media), media)[0][0])
        sample = self.prompt(conversation, media)
        limit = self.settings.encoder_seq_length
        if len(sample.tokens) > limit:
            raise LeftOutError(
                f"{len(sample.tokens)} tokens exceed model.encoder_seq_length={limit}"
            )
        return self._scored(sample)

    def _scored(self, sample: Sample) -> Sample:
        reward_ids = [self.tokenizer.token_id(token) for token in pairs.REWARD_TOKENS]
        return pairs.mark_scored_rows(sample, self.settings.reward.reward_token, reward_ids)

    def _pair(self, turns: list[Turn], media: list[Medium]) -> Sample:
        sides, shared = self._sides(turns, media)
        if self.architecture.scores:
            sides = [self._scored(side) for side in sides]
            shared *= self.settings.reward.reward_token == "last"  # the others read the prompt too
        return pairs.join_sides(sides, shared=shared * self.settings.dpo.shared_prompts)

    def _sides(self, turns: list[Turn], media: list[Medium]) -> tuple[list[Sample], int]:
        """Chosen and rejected, each with the prompt; and how many tokens they have in common."""
        whole = self._tokenise(turns[:-2])
        rules = self.supervision
        limits = self.settings.dpo
        answers = [
            rules.ended(np.array(self.tokenizer.encode(t.target, continues=True)[0], np.int64))
            for t in turns[-2:]
        ]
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
            tokens = np.append(whole.tokens[kept], answer)
            labels = np.append(np.full_like(kept, IGNORED), answer)
            was_cut = len(tokens) < len(whole.tokens) + len(original)
            sides.append(
                Sample(
                    tokens, labels, media, self._place_media(whole, kept, labels), was_cut=was_cut
                )
            )
            if not sides[-1].target_count:
                raise LeftOutError(self._too_long("nothing to learn: no answer is left", whole))
        return sides, len(cut[0][0]) * np.array_equal(cut[0][0], cut[1][0])

    def _with_media(self, turns: list[Turn], media: list[Medium]) -> list[Turn]:
        blocks = [
            (m.kind, media_block(self.architecture, number, m)) for number, m in enumerate(media)
        ]
        return expand_media(turns, blocks) if blocks else turns

    def _tokenise(self, turns: list[Turn]) -> _Tokenised:
        """A run of equal media tokens passes the tokenizer as one token, and is repeated after."""
        sides = [[piece for piece in side if piece.text] for turn in turns for side in turn]
        pieces = [piece for side in sides for piece in side]
        ids, bounds = self.tokenizer.encode(pieces)
        compact, repeats = np.array(ids, np.int64), np.ones(len(ids), np.int64)
        runs = [(p, bounds[at + 1] - 1) for at, p in enumerate(pieces) if p.medium is not None]
        for piece, position in runs:
            repeats[position] = piece.repeat
            if self.template.zero_patch_id and piece.text == self.architecture.marks.patch:
                compact[position] = 0
        moved = [0, *repeats.cumsum().tolist()]
        lengths, first = [], 0
        for side in sides:
            lengths.append(moved[bounds[first + len(side)]] - moved[bounds[first]])
            first += len(side)
        return _Tokenised(
            compact.repeat(repeats),
            list(zip(lengths[::2], lengths[1::2], strict=True)),
            [(piece, moved[position]) for piece, position in runs if piece.repeat],
        )

    def _place_media(self, whole: _Tokenised, kept: Ids, labels: Ids) -> list[Slot]:
        """Find the media blocks among the kept tokens, and take their labels away."""
        slots: list[Slot] = []
        for piece, position in whole.media_runs:
            assert piece.medium is not None
            start, stop = kept.searchsorted([position, position + piece.repeat]).tolist()
            if stop - start < piece.repeat:
                raise LeftOutError(self._too_long("a media block would be cut", whole))
            labels[start:stop] = IGNORED
            if not piece.overwritten:
                continue
            if (
                slots
                and slots[-1].medium == piece.medium
                and slots[-1].start + slots[-1].length == start
            ):
                start = slots.pop().start
            slots.append(Slot(piece.medium, start, stop - start))
        return slots

    def _too_long(self, cause: str, whole: _Tokenised) -> str:
        limit = self.supervision.limit - (not self.supervision.proportional)
        if len(whole.tokens) <= limit:
            dpo = self.settings.dpo
            return cause + " by the limits in model.dpo" * bool(
                dpo.max_prompt_length or dpo.max_length
            )
        return f"{cause}: {len(whole.tokens)} tokens exceed model.encoder_seq_length={limit}"
