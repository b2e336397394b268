"""`auto` and `FILE.jinja` follow a template with each trait that published ones have."""

import json
from pathlib import Path

import pytest

from nemo_mm.data import Conversation, Message
from nemo_mm.errors import ConfigError, DataError
from tests.support import text
from tests.support.chats import TOOLS, answer, calling, count, read, result, system, user
from tests.support.datasets import check, prepared, show
from tests.support.samples import GOLDEN, write_records

INPUTS = GOLDEN / "inputs"
ROUNDS = [user("One?"), answer("First."), user("Two?"), answer("Second.")]
THINKING = [user("One?"), answer("First.", "Hmm."), user("Two?"), answer("Second.", "Aha.")]
PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def template(body="{{ m.content }}", end="<|end|>", prompt=PROMPT, opening=""):
    turn = f"{{{{ '<|' ~ m.role ~ '|>' }}}}{body}{end}"
    return f"{opening}{{% for m in messages %}}{turn}{{% endfor %}}{prompt}"


def applied(made, messages, **options):
    return made.tokenizer.pretrained.apply_chat_template(messages, tokenize=False, **options)


def with_tokenizer(name):
    return [
        "model.tokenizer.library=huggingface",
        f"model.tokenizer.type={INPUTS / f'tokenizer_{name}'}",
        "model.data.conv_template=auto",
    ]


@pytest.mark.parametrize(
    ("name", "file", "trained", "is_corrected"),
    [
        ("last_turn_differs", "two_rounds", ["First.<|stop|>", "Second.<|done|>"], True),
        (
            "two_closing_tokens",
            "two_rounds",
            ["First.<|answered|><|done|>", "Second.<|answered|><|done|>"],
            True,
        ),
        ("own_call_format", "one_call", ['<|use|>zoom {"factor": 2}<|done|>'], True),
        ("own_call_format", "two_rounds", ["First.<|done|>", "Second.<|done|>"], False),
        ("opens_thought", "two_rounds", ["First.<|done|>", "Second.<|done|>"], False),
    ],
)
def test_a_tokenizers_own_template(name, file, trained, is_corrected):
    path = INPUTS / f"{file}.jsonl"
    record, made = json.loads(path.read_text()), prepared(path, *with_tokenizer(name))[1]
    (shown,) = show(path, *with_tokenizer(name))
    assert shown["text"] == applied(made, record["messages"], tools=record.get("tools"))
    found = read(made, **record)
    assert shown["trained_text"] == found.trained[0] == trained
    assert bool(found.stats.corrections) == is_corrected


def test_a_prompt_that_opens_a_thought():
    made = prepared("unused", *with_tokenizer("opens_thought"))[1]
    assert count(read(made, ROUNDS).stats.warnings, "give every answer a thought") == 1
    found = read(made, THINKING[:2])
    assert found.trained == [["Hmm.\n</think>\n\nFirst.<|done|>"]] and not found.stats.warnings
    assert found.texts[0] == found.prompts[0] + found.trained[0][0]


LAST_THOUGHT = template(
    "{% if loop.last and m.reasoning_content %}[{{ m.reasoning_content }}]{% endif %}"
    "{{ m.content }}"
)


def test_each_thought_that_a_template_drops_later_gets_a_sample():
    made = text.with_template(LAST_THOUGHT)
    found = read(made, THINKING)
    assert found.texts == [applied(made, THINKING[:2]), applied(made, THINKING)]
    assert found.trained == [["[Hmm.]First.<|end|>"], ["[Aha.]Second.<|end|>"]]
    assert count(found.stats.repairs, "one sample for each thought") == 1
    assert len(read(made, ROUNDS).texts) == 1
    only_last = read(text.with_template(LAST_THOUGHT, "model.data.mask_history=true"), THINKING)
    assert only_last.trained == [["[Aha.]Second.<|end|>"]]


def test_the_samples_of_a_split_record_have_their_own_media():
    messages = [user("<image>One?"), THINKING[1], user("<image>Two?"), THINKING[3]]
    found = read(text.with_template(LAST_THOUGHT), messages, images=["a.jpg", "b.jpg"])
    assert [len(sample.placeholders) for sample in found.samples] == [1, 2]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "nemotron_3_nano"])
def test_published_templates_that_drop_earlier_thoughts(name):
    file = text.package_file("trl", f"chat_templates/{name}.jinja")
    made = text.with_template(
        file.read_text(), "model.data.chat_template_kwargs.enable_thinking=true"
    )
    found = read(made, THINKING)
    for at, messages in enumerate((THINKING[:2], THINKING)):
        prompt = applied(made, messages[:-1], add_generation_prompt=True, enable_thinking=True)
        assert found.texts[at] == applied(made, messages) == f"{prompt}{found.trained[at][0]}\n"
    assert not found.stats.warnings


def test_the_last_thought_stays_although_the_template_removes_all():
    source = template(
        "{{ m.content.split('</think>')[-1] | trim }}", prompt=PROMPT.replace("|>", "|><think>\n")
    )
    found = read(text.with_template(source), THINKING)
    assert found.trained[1] == ["Aha.\n</think>\n\nSecond.<|end|>"]
    assert found.texts[1] == found.prompts[1] + found.trained[1][0] and "Hmm" not in found.texts[1]
    assert count(found.stats.repairs, "kept the last answer's thought") == 1


def test_a_thought_between_tags_moves_to_the_field_that_the_template_reads():
    made = text.with_template(template("<think>{{ m.reasoning_content }}</think>{{ m.content }}"))
    found = read(made, [user("One?"), answer("<think>\nHmm.\n</think>\n\nFirst.")])
    assert found.texts == [applied(made, THINKING[:2])]
    assert count(found.stats.repairs, "moved a thought") == len(found.stats.corrections) == 1


def test_a_warning_names_the_variable_that_makes_the_prompt_fit():
    prompt = PROMPT.replace("|>", "|>{{ '' if enable_thinking else '[]' }}")
    found = read(text.with_template(template(prompt=prompt)), ROUNDS)
    assert count(found.stats.warnings, "chat_template_kwargs.enable_thinking=true") == 1


PARTS = template(
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<|picture|>' if p.type == 'image' else p.text }}{{ '' if loop.last else ' + ' }}"
    "{% endfor %}{% endif %}"
)


def parts(*texts):
    return [{"type": "text", "text": said} if said else {"type": "image"} for said in texts]


def test_a_template_joins_parts_itself():
    made = text.with_template(PARTS)
    messages = [user(parts("a", None, "b", "c")), answer(parts("d", "e"))]
    found = read(made, messages, images=["a.jpg"])
    assert found.texts == [applied(made, messages).replace("<|picture|>", "<image>")]
    assert found.trained == [["d + e<|end|>"]] and len(found.samples[0].placeholders) == 1
    assert count(found.stats.corrections, "joins content parts") == 1


def test_parts_cannot_be_joined_into_a_turn_token():
    made = text.with_template(PARTS.replace(" + ", ""))
    found = read(made, [user(parts("<|e", "nd|>")), answer("a")])
    assert found.samples[0].tokens.tolist().count(made.tokenizer.token_id("<|end|>")) == 2


CALLS = template(
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<|call|>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}",
    opening="{{ tools | tojson if tools }}",
)
CALLING = [user("Go."), calling(2, 3, content="Wait."), result(2, "a"), result(3, "b"), answer("c")]


def test_calls_are_written_the_templates_way_unless_a_format_is_set():
    made = text.with_template(CALLS)
    found = read(made, CALLING, tools=TOOLS)
    assert found.texts == [applied(made, CALLING, tools=TOOLS)]
    assert found.trained == [
        ['Wait.<|call|>zoom{"factor": 2}<|call|>zoom{"factor": 3}<|end|>', "c<|end|>"]
    ]
    assert {made.tokenizer.token_id("<|end|>")} < made.stop_ids()
    written = read(
        text.with_template(CALLS, "model.data.tool_format=default"), CALLING, tools=TOOLS
    )
    assert written.trained[0][0].startswith("Wait.\nAction: zoom\n")


def test_turn_tokens_stay_text_in_arguments_results_and_schemas():
    made = text.with_template(CALLS)
    harmless = {"messages": CALLING, "tools": TOOLS}
    hostile = json.loads(json.dumps(harmless).replace("factor", "<|end|>").replace('"a"', '"</s>"'))
    special = set(map(made.tokenizer.token_id, made.tokenizer.protected))
    first, second = (read(made, **record).samples[0].tokens for record in (harmless, hostile))
    assert [t for t in first if t in special] == [t for t in second if t in special]


@pytest.mark.parametrize(
    ("source", "messages", "counter", "words"),
    [
        (template(), THINKING, "repairs", "dropped a thought"),
        (template(), CALLING, "repairs", "wrote tools out as text"),
        (CALLS.replace("{{ tools | tojson if tools }}", ""), CALLING, "warnings", "list of tools"),
        (
            CALLS.replace("m.content", "m.content if not m.tool_calls"),
            CALLING,
            "warnings",
            "text beside a call",
        ),
        (
            template("{{ m.content if m.role != 'system' }}"),
            [system("Brief."), *ROUNDS],
            "repairs",
            "joined the system text",
        ),
        (
            template("{{ m.content if m.role != 'system' or loop.first }}"),
            [*ROUNDS[:2], system("Brief."), *ROUNDS[2:]],
            "repairs",
            "joined a later system",
        ),
        (
            template("{{ m.content.split('##')[-1] }}"),
            [user("a"), answer("Lost. ## Kept.")],
            "warnings",
            "removes words of some answers",
        ),
    ],
)
def test_nothing_is_dropped_in_silence(source, messages, counter, words):
    found = read(text.with_template(source), messages, tools=TOOLS if messages is CALLING else None)
    assert count(getattr(found.stats, counter), words)


def test_an_answer_ends_with_the_token_that_opens_the_next_turn():
    made = text.with_template(template(end=""))
    found = read(made, [*ROUNDS[:2], system("Brief."), *ROUNDS[2:], *ROUNDS[:2]])
    assert found.trained == [["First.<|system|>", "Second.<|user|>", "First.<|user|>"]]
    assert made.tokenizer.token_id("<|user|>") in made.stop_ids()


def test_answers_that_repeat_the_question_or_the_templates_words():
    said = ["a", "<|assistant|>a<|end|>", "assistant"]
    messages = [message for words in said for message in (user(words), answer(words))]
    found = read(text.with_template(template()), messages)
    assert found.trained == [[f"{words}<|end|>" for words in said]]


def test_variables_come_from_the_settings_and_from_the_record():
    source = template(opening="{{ effort }} {{ mood }}")
    made = text.with_template(source, "model.data.chat_template_kwargs={effort: low, mood: calm}")
    found = read(made, ROUNDS, chat_template_kwargs={"mood": "</s>"})
    assert found.texts == [applied(made, ROUNDS, effort="low", mood="</s>")]
    assert made.tokenizer.eos_id not in found.samples[0].tokens
    with pytest.raises(ConfigError, match="cannot set messages"):
        text.with_template(source, "model.data.chat_template_kwargs={messages: 1}")


def test_a_pair_whose_sides_differ_in_several_messages():
    made = text.with_template(CALLS)
    sides = {"chosen": CALLING[1:], "rejected": [answer("No.")]}
    found = read(made, prompt=CALLING[:1], tools=TOOLS, **sides)
    (sample,), prompt = found.samples, applied(made, CALLING[:1], tools=TOOLS)
    assert found.texts[0] == applied(made, CALLING, tools=TOOLS) + "No.<|end|>"
    assert (
        made.tokenizer.decode(sample.tokens[: sample.answer_starts[0]]) == prompt + "<|assistant|>"
    )
    assert found.trained[0][1:] == ["c<|end|>", "No.<|end|>"]


def test_a_template_in_a_file():
    Path("own.jinja").write_text(template(end="{{ eos_token }}"))
    path = write_records("a.jsonl", [{"messages": ROUNDS}])
    (shown,) = show(path, "model.data.conv_template=own.jinja")
    assert shown["trained_text"] == ["First.<|im_end|>", "Second.<|im_end|>"]
    assert check(path, "model.data.conv_template=own.jinja")["template"] == "own.jinja"
    with pytest.raises(ConfigError, match=r"absent\.jinja cannot be read"):
        show(path, "model.data.conv_template=absent.jinja")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for m in messages %}", r"fails with .*conv_template=FILE\.jinja"),
        ("<|im_start|>Hello.", "does not write the question; set model.data.conv_template=chatml"),
        ("<think>{{ messages[-1].content }}", r"in order; .*conv_template=FILE\.jinja"),
    ],
)
def test_a_template_that_cannot_be_followed_is_refused_with_advice_that_fits(source, message):
    with pytest.raises(ConfigError, match=message):
        text.with_template(source)


def test_a_record_that_loses_a_call_is_refused():
    made = text.with_template(CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"))
    with pytest.raises(DataError, match=r"leaves out a call.*tool_format=default"):
        read(made, CALLING, tools=TOOLS)


def test_the_prompt_for_generation_is_the_templates():
    made = text.with_template(LAST_THOUGHT)
    asked = [Message("user", "One?"), Message("assistant", "First."), Message("user", "Two?")]
    tokens = made.prompt(Conversation(prompt=asked, response=[]), []).tokens
    assert made.tokenizer.decode(tokens) == applied(made, ROUNDS[:3], add_generation_prompt=True)
