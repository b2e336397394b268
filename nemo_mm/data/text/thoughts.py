"""Read and write the thoughts that stand between tags in an answer."""

import re

from nemo_mm.data.conversation import Message

OPEN, CLOSE = "<think>", "</think>"
THOUGHT = re.compile(rf"{OPEN}.*?{CLOSE}\n*", re.DOTALL)
_LEADING = re.compile(rf"(\s*{OPEN})(.*?)({CLOSE}\n*)(.*)", re.DOTALL)


def inline_thought(thought: str) -> str:
    return f"{OPEN}\n{thought.strip()}\n{CLOSE}\n\n"


EMPTY_THOUGHT = inline_thought("")


def split_thought(text: str) -> tuple[str, str, str, str]:
    """Split a text into the opening tag, the thought, the closing tag and the rest."""
    found = _LEADING.fullmatch(text)
    return (found[1], found[2], found[3], found[4]) if found else ("", "", "", text)


def has_thought(answer: Message) -> bool:
    return bool(answer.thought or split_thought(answer.preface or answer.content)[1].strip())
