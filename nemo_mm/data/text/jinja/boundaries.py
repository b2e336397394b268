"""Find out what a template writes before an answer, and which token ends one."""

import json
import os
import re
from functools import lru_cache
from typing import NamedTuple

from nemo_mm.data.text.jinja.engine import Engine, TemplateError
from nemo_mm.data.text.jinja.traits import (
    ANSWER,
    ARGUMENT,
    NEXT_ANSWER,
    NEXT_QUESTION,
    QUESTION,
    RESULT,
    Traits,
)

_OPEN_TAG = re.compile(r"<[^<>\s]*\Z|\[[^\[\]\s]*\Z")


class Header(NamedTuple):
    prompt: str
    """What follows the last question in a generation prompt."""
    constant: str
    """The start of `prompt` that stands before every answer."""


class Ending(NamedTuple):
    """Holds the tokens that end an answer. None means that the template writes no such token."""

    earlier: str | None
    last: str | None


class Endings(NamedTuple):
    answer: Ending
    call: Ending
    is_first_token: bool
    """Whether the first token after an answer ends it, or else no token does, in all rounds."""


def agreed_length(prompt: str, text: str) -> int:
    """Return the length of the common prefix, which does not end inside a tag."""
    if text.startswith(prompt):
        return len(prompt)
    return len(_OPEN_TAG.sub("", _common_prefix(prompt, text)))


def _common_prefix(first: str, second: str) -> str:
    return os.path.commonprefix([first, second])  # noqa: RUF071 (these are texts, not paths)


@lru_cache(maxsize=64)
def find_header(engine: Engine, traits: Traits, follows_result: bool, variables: str) -> Header:
    """Return the header of an answer, given the record's own variables as JSON."""
    given = json.loads(variables)
    marker, messages = QUESTION, traits.content.chat(QUESTION, ANSWER)
    if follows_result and traits.calls:
        marker, messages = RESULT, traits.calls.probe(traits.content)
    longer = [*messages, *traits.content.chat(NEXT_QUESTION, NEXT_ANSWER)]
    prompt = engine.attempt(messages[:-1], True, **given).partition(marker)[2]
    texts = [engine.attempt(chat, **given).partition(marker)[2] for chat in (messages, longer)]
    return Header(prompt, prompt[: min(agreed_length(prompt, text) for text in texts)])


def find_endings(engine: Engine, traits: Traits, tokens: re.Pattern[str], eos: str) -> Endings:
    """Return the endings, given a pattern for the tokens that only a template can write."""
    markers = (QUESTION, ANSWER, NEXT_QUESTION, NEXT_ANSWER)
    text = engine.render(traits.content.chat(*markers))
    found = re.fullmatch("(.*?)" + "(.*?)".join(markers) + "(.*)", text, re.DOTALL)
    if not found:
        raise TemplateError("the chat template does not write all questions and answers in order")
    opening, after_question, between, _, closing = found.groups()
    own = tokens.findall(between.removesuffix(_opener(opening, after_question, between, tokens)))
    next_turn = tokens.match(between.lstrip())
    earlier = eos if eos in between else own[-1] if own else next_turn[0] if next_turn else None
    last_tokens = tokens.findall(closing)
    answer = Ending(earlier, _choose(last_tokens, earlier, eos))
    firsts = [next(iter(found), None) for found in (tokens.findall(between), last_tokens)]
    is_first_token = answer == (None, None) or {*answer, *firsts} == {earlier}
    return Endings(answer, _call_ending(engine, traits, tokens, answer), is_first_token)


def _choose(tokens: list[str], *preferred: str | None) -> str | None:
    """Return the first preferred one that is among the tokens, or else the last token."""
    return next((token for token in [*preferred, *tokens[-1:]] if token in tokens), None)


def _opener(opening: str, after_question: str, between: str, tokens: re.Pattern[str]) -> str:
    """Return what opens a question: it stands before the first one and before later ones."""
    shared = _common_prefix(opening[::-1], between[::-1])[::-1]
    # A default system text ends as a question does, and that end is no part of the opener.
    question_end = tokens.search(after_question)
    shared = shared.rpartition(question_end[0])[2] if question_end else shared
    first_token = tokens.search(shared)
    return shared[first_token.start() :] if first_token else ""


def _call_ending(engine: Engine, traits: Traits, tokens: re.Pattern[str], answer: Ending) -> Ending:
    if not traits.calls:
        return answer
    messages = traits.calls.probe(traits.content)
    between = engine.attempt(messages).partition(ARGUMENT)[2].partition(RESULT)[0]
    closing = engine.attempt(messages[:2]).partition(ARGUMENT)[2]
    if answer.last is None:  # the token that opens the next turn ends this one
        next_turn = tokens.match(between.removeprefix(closing).lstrip())
        return Ending(next_turn[0] if next_turn else None, None)
    before_result, at_end = tokens.findall(between), tokens.findall(closing)
    shared = [token for token in at_end if token in before_result]
    earlier = answer.earlier if answer.earlier in before_result else _choose(shared)
    return Ending(earlier, _choose(at_end, answer.last, earlier))
