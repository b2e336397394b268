"""Records in OpenAI's form, and what a processor makes of them."""

from copy import deepcopy
from typing import NamedTuple

from nemo_mm.data.inspection.excerpts import spans
from nemo_mm.data.read_stats import ReadStats
from nemo_mm.data.sample import MediaItem
from nemo_mm.data.text.render import text_of
from nemo_mm.data.text.templates import EOS
from tests.support.datasets import convert

PICTURE = MediaItem("image", "a.jpg", 1, 32, 32)
_FACTOR = {"type": "integer", "description": "How far."}
_PARAMETERS = {"type": "object", "properties": {"factor": _FACTOR}, "required": ["factor"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "zoom", "description": "Look closer.", "parameters": _PARAMETERS},
    }
]


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def answer(content, thought=None, **fields):
    thoughts = {"reasoning_content": thought} if thought else {}
    return {"role": "assistant", "content": content, **thoughts, **fields}


def calling(*factors, content="", thought=None):
    calls = [
        {
            "id": f"zoom{factor:05d}",
            "type": "function",
            "function": {"name": "zoom", "arguments": {"factor": factor}},
        }
        for factor in factors
    ]
    return answer(content, thought, tool_calls=calls)


def result(factor, content):
    return {"role": "tool", "name": "zoom", "tool_call_id": f"zoom{factor:05d}", "content": content}


class Read(NamedTuple):
    """Holds one entry for each sample that a record gives."""

    texts: list[str]
    trained: list[list[str]]
    """Decoded from the tokens that carry loss."""
    prompts: list[str]
    samples: list
    stats: ReadStats


def read(processor, messages=None, **fields):
    record = deepcopy(fields | ({"messages": messages} if messages else {}))
    eos = processor.tokenizer.pretrained.eos_token
    found = Read([], [], [], [], ReadStats())
    for conversation in processor.adapt(convert(record), found.stats):
        found.samples.append(processor.sample(conversation, [PICTURE] * len(conversation.images)))
        parts = spans(found.samples[-1], processor.tokenizer)
        found.trained.append([part.text for part in parts if part.style not in ("plain", "media")])
        found.texts.append(text_of(processor.render(conversation, [])).replace(EOS, eos))
        if not conversation.raw:
            found.prompts.append(text_of(processor.renderer.render_prompt(conversation)))
    return found


def count(counter, words):
    """Return the sum of the counts whose text holds these words."""
    return sum(number for text, number in counter.items() if words in text)
