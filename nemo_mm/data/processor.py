"""Conversation to sample: render, tokenise, expand media, label and cut."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from nemo_mm.config.architecture import Architecture
from nemo_mm.config.model_schema import ModelConfig
from nemo_mm.data.conversation import Conversation, LeftOutError
from nemo_mm.data.media_tokens import MediaTokens, features_per_frame
from nemo_mm.data.plugins import import_plugin
from nemo_mm.data.sample import IGNORED, Ids, Medium, Sample, Slot
from nemo_mm.data.text import auto_template
from nemo_mm.data.text.render import Piece, Renderer, Turn, expand_media
from nemo_mm.data.text.templates import CONTENT, TEMPLATES, Template
from nemo_mm.data.text.tokenizer import Tokenizer, add_missing_tokens
from nemo_mm.data.text.tokenizer_files import load_tokenizer
from nemo_mm.data.text.truncation import Supervision
from nemo_mm.data.text.vocabulary import Vocabulary
from nemo_mm.errors import ConfigError, look_up


class _Tokenised(NamedTuple):
    tokens: Ids
    turns: list[tuple[int, int]]  # lengths of source and target
    media_runs: list[tuple[Piece, int]]  # each with its first position


class Processor:
    """The same object prepares training samples and prompts for generation."""

    def __init__(
        self, model: ModelConfig, architecture: Architecture, pretrained: Any, template: Template
    ) -> None:
        data, extra = model.data, model.tokenizer.additional_special_tokens or []
        self.architecture, self.template = architecture, template
        self.media_tokens = MediaTokens.of_neva(
            model.mm_cfg.llm.model_type, model.mm_cfg.use_im_start_end
        )
        media = self.media_tokens.all() if architecture.tower else []
        self._pretrained_size = len(pretrained)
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
            self.media_tokens.block(0, features_per_frame(architecture, *tower.crop_size))

    @classmethod
    def from_config(cls, model: ModelConfig, architecture: Architecture) -> "Processor":
        for plugin in model.data.plugins or ():
            import_plugin(plugin)
        pretrained = load_tokenizer(model.tokenizer, architecture.decoder_source)
        return cls(model, architecture, pretrained, _choose_template(model, pretrained))

    def identity(self) -> dict[str, Any]:
        """All that decides which samples come out."""
        tower = self.architecture.tower
        return {
            "tokenizer": self.tokenizer.fingerprint(),
            "chat_template": self.template.name == "auto"
            and self.tokenizer.pretrained.chat_template,
            "renderer": asdict(self.renderer),
            "supervision": [asdict(self.supervision), self._eod_mask_loss],
            "media_tokens": asdict(self.media_tokens),
            "grid": tower
            and [
                tower.image_size,
                tower.patch_dim,
                tower.class_token_length * tower.keeps_class_token,
            ],
            "merged_side": self.architecture.projector.merged_side,
        }

    def stop_ids(self) -> set[int]:
        """The tokens that end an answer."""
        ids, _ = self.tokenizer.encode([Piece(self.template.answer.partition(CONTENT)[2])], True)
        return {self.tokenizer.eos_id, *ids[-1:]}

    def vocabulary(self, model: ModelConfig) -> Vocabulary:
        turn_tokens = self.template.special_tokens if self.supervision.train_on_prompt else ()
        targets = {
            *self.stop_ids(),
            *map(self.tokenizer.token_id, [*self._extra_tokens, *turn_tokens]),
        }
        new_targets = sorted(token for token in targets if token >= self._pretrained_size)
        return Vocabulary(
            size=max(
                self.architecture.decoder.vocab_size,
                len(self.tokenizer),
                model.override_vocab_size or 0,
            ),
            multiple=model.make_vocab_size_divisible_by,
            trained_ids=tuple(new_targets) if model.mm_cfg.llm.freeze else (),
        )

    def render(self, conversation: Conversation, media: list[Medium]) -> list[Turn]:
        """The training text. For a pair, the two answers follow as turns without a source."""
        if len(conversation.response) == 1:
            return self._with_media(self.renderer.render(conversation), media)
        prompt, answers = self.renderer.render_pair(conversation)
        return [*self._with_media(prompt, media), *(Turn([], answer) for answer in answers)]

    def sample(self, conversation: Conversation, media: list[Medium]) -> Sample:
        if self.template.name == "auto" and not conversation.raw:
            single = replace(conversation, response=conversation.response[:1])
            auto_template.check(self.renderer, self.tokenizer.pretrained, single)
        turns = self.render(conversation, media)
        if len(conversation.response) == 2:
            return self._pair(turns, media)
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

    def _pair(self, turns: list[Turn], media: list[Medium]) -> Sample:
        whole = self._tokenise(turns[:-2])
        answers = [np.array(self.tokenizer.encode(t.target, continues=True)[0]) for t in turns[-2:]]
        prompt, cut = self.supervision.apply_to_pair(whole.tokens, answers)
        tokens = np.concatenate([prompt, *cut])
        labels = np.concatenate([np.full_like(prompt, IGNORED), *cut])
        slots = self._place_media(whole, np.arange(len(prompt)), labels)
        if not len(prompt) or not all(map(len, cut)):
            raise LeftOutError(self._too_long("nothing to learn: no answer is left", whole))
        was_cut = len(tokens) < len(whole.tokens) + sum(map(len, answers))
        return Sample(
            tokens, labels, media, slots, (len(prompt), len(prompt) + len(cut[0])), was_cut
        )

    def _with_media(self, turns: list[Turn], media: list[Medium]) -> list[Turn]:
        blocks = []
        for number, medium in enumerate(media):
            per_frame = features_per_frame(self.architecture, medium.height, medium.width)
            blocks.append((medium.kind, self.media_tokens.block(number, medium.frames * per_frame)))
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
            if self.template.zero_patch_id and piece.text == self.media_tokens.patch:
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
            return cause
        return f"{cause}: {len(whole.tokens)} tokens exceed model.encoder_seq_length={limit}"


def _choose_template(model: ModelConfig, pretrained: Any) -> Template:
    data = model.data
    key = "model.data.conv_template" if data.conv_template else "model.mm_cfg.llm.model_type"
    name = data.conv_template or model.mm_cfg.llm.model_type or "auto"
    template = look_up(TEMPLATES | {"auto": None}, name, key) or auto_template.derive_template(
        pretrained
    )
    if data.default_system is None:
        return template
    if template.system is None:
        raise ConfigError(f"model.data.default_system is set, but {name} has no place for it.")
    return replace(template, default_system=data.default_system)
