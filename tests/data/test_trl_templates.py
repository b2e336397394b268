"""Every chat template that TRL ships, against `apply_chat_template`."""

import json
import re
from contextlib import suppress
from copy import deepcopy
from itertools import product

import pytest
from transformers.utils import chat_template_utils

from nemo_mm.data.text.jinja.engine import FIXED_DATE
from nemo_mm.errors import DataError
from tests.support import text
from tests.support.chats import TOOLS, answer, calling, count, read, result, system, user

FOLDER = text.package_file("trl", "chat_templates")
ROUNDS = [user("Alpha?"), answer("First."), user("Beta?"), answer("Second.")]
CHATS = {
    "rounds": ROUNDS,
    "system": [system("Brief."), user(" Alpha?\n"), answer("\nFirst. ")],
    "later system": [*ROUNDS[:2], system("Brief."), *ROUNDS[2:]],
    "thought": [user("Alpha?"), answer("First.", "Hmm.")],
    "last call": [user("Alpha?"), calling(71)],
    "call": [user("Alpha?"), calling(71), result(71, "EXIT"), answer("First.")],
    "text and call": [user("Alpha?"), calling(71, content="Wait.")],
    "thought and call": [user("Alpha?"), calling(71, thought="Hmm.")],
    "two calls": [
        *(user("Alpha?"), calling(71, 72)),
        *(result(71, "EXIT"), result(72, "OPEN"), answer("First.")),
    ],
}
SAID = re.compile(r"First\.|Second\.|Hmm\.|Wait\.|(?<![0-9])7[12]\b")
HEARD = re.compile(r"Alpha\?|Beta\?|Brief\.|EXIT|OPEN")


@pytest.fixture(autouse=True)
def _fixed_date(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", _Clock)


class _Clock:
    now = staticmethod(lambda: FIXED_DATE)


def spellings(messages):
    """Yield the messages in each of the forms that templates expect."""
    for as_parts, as_text, as_none in product((False, True), repeat=3):
        spelt = deepcopy(messages)
        for message in spelt:
            for call in message.get("tool_calls", ()) if as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            if not message["content"]:
                message["content"] = None if as_none else ""
            elif as_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        yield spelt


def reference(tokenizer, messages, tools):
    """Return the text and each answer's prompt, or None if the template loses some of the words."""
    words = [*SAID.findall(str(messages)), *HEARD.findall(str(messages))]

    def apply(chat, **options):
        # This function takes `content: None` as it is, which some templates need before a call.
        variables = tokenizer.special_tokens_map | options
        return chat_template_utils.render_jinja_template(
            [chat], tools=tools, chat_template=tokenizer.chat_template, **variables
        )[0][0]

    for spelt in spellings(messages):
        with suppress(Exception):
            is_plain = all(message["content"] is not None for message in spelt)
            whole = (
                tokenizer.apply_chat_template(spelt, tools=tools, tokenize=False)
                if is_plain
                else apply(spelt)
            )
            if all(word in whole for word in words) and "'type': 'text'" not in whole:
                answers = [at for at, message in enumerate(spelt) if message["role"] == "assistant"]
                return whole, [apply(spelt[:at], add_generation_prompt=True) for at in answers]
    return None


def check_spans(tokenizer, messages, found, prompts):
    whole, trained = found.texts[0], found.trained[0]
    answers = [message for message in messages if message["role"] == "assistant"]
    ends = tuple(tokenizer.get_added_vocab())
    for message, span, prompt in zip(answers, trained, prompts, strict=True):
        assert sorted(set(SAID.findall(span))) == sorted(set(SAID.findall(json.dumps(message))))
        assert not HEARD.search(span) and span.endswith(ends)
        if whole.startswith(prompt):
            assert whole.startswith(prompt + span)
    # Nothing that the model must write is left after the last span, but perhaps a second end.
    rest = whole.rpartition(trained[-1])[2].strip()
    assert rest in ("", tokenizer.eos_token) or prompts[0].rstrip().endswith(rest)


def check_chat(made, messages):
    tokenizer = made.tokenizer.pretrained
    tools = TOOLS if "tool_calls" in str(messages) else None
    expected = reference(tokenizer, messages, tools)
    try:
        found = read(made, messages, tools=tools)
    except DataError as error:
        assert expected is None and "model.data." in str(error)
        return
    whole = found.texts[0]
    if expected is None:  # what the template loses is written another way, or reported
        is_complete = all(word in whole for word in SAID.findall(json.dumps(messages)))
        is_thought = is_complete and "Hmm." in whole
        assert found.stats.repairs or found.stats.warnings or is_thought
    elif not count(found.stats.repairs, "joined a later"):  # the template would move its text
        added_end = whole.removeprefix(expected[0])
        assert added_end == "" or added_end in tokenizer.get_added_vocab()
        assert found.prompts[0] == expected[1][-1]
        check_spans(tokenizer, messages, found, expected[1])


def check_earlier_thoughts(made):
    """Each thought is trained once, or else its loss is counted."""
    messages = [user("Alpha?"), answer("First.", "Hmm."), user("Beta?"), answer("Second.", "Aha.")]
    found = read(made, messages)
    trained = "".join(span for sample in found.trained for span in sample)
    kept = trained.count("Hmm.") + trained.count("Aha.")
    assert kept + count(found.stats.repairs, "dropped a thought") == 2
    assert (trained.count("First."), trained.count("Second.")) == (1, 1)
    assert len(found.texts) == 1 or "Hmm." not in found.texts[-1]


def check_typed_tokens(made):
    typed = "".join(made.tokenizer.protected)
    special = set(map(made.tokenizer.token_id, made.tokenizer.protected))
    harmless, hostile = (
        read(made, [user(f"<image>\nA{words}?"), answer(f"B{words}.")], images=["a.jpg"])
        for words in ("", typed)
    )
    assert typed in hostile.trained[0][0]
    first, second = (found.samples[0] for found in (harmless, hostile))
    assert len(first.placeholders) == len(second.placeholders) == 1
    assert [t for t in first.tokens if t in special] == [t for t in second.tokens if t in special]


@pytest.mark.slow_matrix(every=7)
@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.jinja")))
def test_a_template_of_trl(name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    made = text.with_template(source, "model.encoder_seq_length=8192")
    for messages in CHATS.values():
        check_chat(made, messages)
    check_earlier_thoughts(made)
    check_typed_tokens(made)
