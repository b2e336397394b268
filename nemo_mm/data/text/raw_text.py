"""Render the conversations that get no chat template: plain texts, and texts already rendered."""

from dataclasses import dataclass, replace

from nemo_mm.data.conversation import Conversation
from nemo_mm.data.text.render import Piece, Turn
from nemo_mm.data.text.templates import EOS


@dataclass(frozen=True)
class RawRenderer:
    adds_eos: bool
    parses_special_tokens: bool
    ends: tuple[str, ...]
    """The tokens after which a text whose tokens are parsed needs no EOS."""

    def render(self, conversation: Conversation) -> list[Turn]:
        (turn,), answer = self.render_prompt(conversation), conversation.response[0]
        is_document = not turn.source and bool(conversation.media())
        has_end = self.parses_special_tokens and answer.content.rstrip().endswith(self.ends)
        text = Piece(answer.content, not self.parses_special_tokens, is_document)
        turn = Turn(turn.source, [text, Piece(EOS if self.adds_eos and not has_end else "")])
        return [turn if answer.trained else turn.untrained()]

    def render_prompt(self, conversation: Conversation) -> list[Turn]:
        typed = not self.parses_special_tokens
        return [Turn([Piece(message.content, typed, True) for message in conversation.prompt], [])]

    def render_pair(self, conversation: Conversation) -> tuple[list[Turn], list[list[Turn]]]:
        sides = [self.render(replace(conversation, response=[a])) for a in conversation.response]
        return self.render_prompt(conversation), [[Turn([], side[0].target)] for side in sides]
