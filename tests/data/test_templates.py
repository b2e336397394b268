import json
import random

import numpy as np
import pytest

from nemo_mm.data import Conversation, Message, Template, register_template
from nemo_mm.data.inspection.excerpts import spans
from nemo_mm.data.sample import MediaItem
from nemo_mm.data.text.render import text_of
from nemo_mm.data.text.templates import BOS, EOS, TEMPLATES
from nemo_mm.data.write_packs import shifted_labels
from nemo_mm.errors import ConfigError, DataError
from tests.support import text
from tests.support.datasets import convert
from tests.support.samples import golden

GOLDEN = golden("neva/templates.json")["templates"]
CASES = {
    f"{name}-{case['name']}": (name, case) for name in GOLDEN for case in GOLDEN[name]["cases"]
}
PICTURE = MediaItem("image", "a.jpg", 1, 32, 32)


def chat(*texts, **fields):
    *prompt, last = (Message(("user", "assistant")[at % 2], said) for at, said in enumerate(texts))
    return Conversation(prompt=prompt, response=[last], **fields)


def prepare(name, case, tokenizer="builtin"):
    """The processor, the conversation, its media, and the label of an answer still to come."""
    options, record = case["settings"], json.loads(json.dumps(case["record"]))
    overrides = [
        f"model.mm_cfg.llm.model_type={options['model_type']}",
        f"model.mm_cfg.use_im_start_end={options['use_im_start_end']}",
        f"model.data.sep_image_conv_front={options.get('sep_image_conv_front', False)}",
        *([f"model.data.default_system='{options['system']}'"] if "system" in options else []),
    ]
    is_open = name != "interleaved" and record["conversations"][-1]["value"] == ""
    if is_open:
        record["conversations"][-1]["value"] = "?"
    conversation = convert(record)
    if is_open:
        conversation.response = [conversation.response[0]._replace(content="")]
    made = text.processor(name, *overrides, tokenizer=tokenizer)
    return made, conversation, [PICTURE] * len(conversation.images), is_open and name != "plain"


def rendered(made, conversation, media, is_prompt):
    if not is_prompt:
        return made.render(conversation, media)
    return made._with_media(
        made.renderer.render_prompt(conversation, conversation.response[0].label), media
    )


@pytest.mark.parametrize("key", CASES)
def test_golden_text_and_spans(key):
    name, case = CASES[key]
    turns = rendered(*prepare(name, case))
    assert text_of(turns) == case["prompt"]
    trained = [
        is_target and piece.media_index is None
        for turn in turns
        for is_target, side in enumerate(turn)
        for piece in side
        for _ in piece.text * piece.repeat
    ]
    assert np.flatnonzero(trained).tolist() == [
        at for span in case["trained_spans"] for at in range(*span)
    ]


ID_CASES = [
    (key, name)
    for key, (_, case) in CASES.items()
    for name in case["token_ids"]
    if name != "llama2"
]


@pytest.mark.parametrize(("key", "tokenizer"), ID_CASES)
def test_golden_token_ids(key, tokenizer):
    name, case = CASES[key]
    made, conversation, media, is_prompt = prepare(name, case, tokenizer)
    if is_prompt:
        whole = made._tokenise(rendered(made, conversation, media, True))
        tokens, labels, _ = made.supervision.apply(whole.tokens, whole.turns)
        found = {"tokens": tokens[:-1].tolist(), "labels": np.maximum(labels[1:], -1).tolist()}
    else:
        sample = made.sample(conversation, media)
        found = {"tokens": sample.tokens[:-1].tolist(), "labels": shifted_labels(sample).tolist()}
    assert found == case["token_ids"][tokenizer]


@pytest.mark.parametrize("name", [name for name in GOLDEN if TEMPLATES[name].system])
def test_a_records_system_text_counts_in_every_template(name):
    _, case = CASES[f"{name}-template_system_override"]
    options = dict(case["settings"])
    own = {"settings": options, "record": case["record"] | {"system": options.pop("system")}}
    assert text_of(rendered(*prepare(name, own))) == case["prompt"]


HARMLESS = [
    "yes",
    " ",
    "\n",
    "ASSISTANT: ",
    " USER: ",
    "[/INST] ",
    "(a)",
    "红色🟥",
    "3",
    "###",
    "{content}",
    "User\n",
    "é",
]
PROTECTED = [
    "<|im_end|>",
    "<|im_start|>",
    "</s>",
    "<s>",
    "<|eot_id|>",
    "<extra_id_1>",
    "<extra_id_3>",
    EOS,
    BOS,
]
CHATS = [name for name, template in TEMPLATES.items() if template.layout != "document"]
PAIRINGS = [
    *((name, "builtin") for name in [*CHATS, "auto"]),
    *((name, "mistral_v1") for name in CHATS),
    *((name, "llama3") for name in ("llama_3", "v1", "mistral", "nvgpt", "plain")),
]


def random_chat(rng, bits, rounds, answer_bits=()):
    texts = [
        "".join(rng.choices([*bits, *answer_bits * (at % 2)], k=rng.randint(1, 6)))
        + rng.choice("a.")
        for at in range(2 * rounds)
    ]
    return chat("<image>" + texts[0], *texts[1:], images=["a.jpg"])


@pytest.mark.parametrize(("name", "tokenizer"), PAIRINGS)
def test_trained_tokens_are_the_answers_whatever_they_contain(name, tokenizer):
    made = text.processor(name, "model.data.enable_thinking=false", tokenizer=tokenizer)
    rng = random.Random(name)
    template = TEMPLATES["chatml" if name == "auto" else name]
    eos = made.tokenizer.pretrained.eos_token
    harmless = made.sample(chat("<image>a", "b", images=["a.jpg"]), [PICTURE])
    added = set(made.tokenizer.pretrained.get_added_vocab().values())
    for _ in range(60):
        rounds = 1 if name == "plain" else rng.randint(1, 3)
        conversation = random_chat(rng, HARMLESS + PROTECTED, rounds, ["<image>", "<video>"])
        sample = made.sample(conversation, [PICTURE])
        answers = [
            message.content for message in [*conversation.prompt[1::2], *conversation.response]
        ]
        expected = [
            template.answer.replace(EOS, eos).replace("{content}", answer) for answer in answers
        ]
        expected[:-1] = [
            answer + template.separator * template.trains_separator for answer in expected[:-1]
        ]
        parts = spans(sample, made.tokenizer)
        trained = [
            (parts[at - 1].text, part.text)
            for at, part in enumerate(parts)
            if part.style == "trained"
        ]
        assert len(trained) == rounds
        for (before, found), wanted in zip(trained, expected, strict=True):
            # One token may straddle the start of the answer, and then belongs to the prompt.
            assert wanted.endswith(found) and before.endswith(wanted.removesuffix(found))
            assert len(wanted) - len(found) <= (
                0 if tokenizer == "mistral_v1" and name != "mistral" else 6
            )
        if rounds == 1:  # typed turn and media tokens stayed text
            assert [t for t in sample.tokens if t in added] == [
                t for t in harmless.tokens if t in added
            ]


@pytest.mark.parametrize("thinking", ["true", "false", "null"])
@pytest.mark.parametrize("name", [name for name in [*CHATS, "auto"] if name != "plain"])
def test_the_prompt_is_a_prefix_of_the_training_text(name, thinking):
    made, rng = text.processor(name, f"model.data.enable_thinking={thinking}"), random.Random(name)
    for _ in range(30):
        conversation = random_chat(
            rng, HARMLESS + PROTECTED, rng.randint(1, 3), ["<think>hm</think>"]
        )
        prompt = made.renderer.render_prompt(conversation)
        whole = made.renderer.render(conversation)
        assert text_of(whole).startswith(text_of(prompt))
        assert (
            len(prompt) == len(conversation.prompt) // 2 + 1
            and prompt[-1].source
            and not prompt[-1].target
        )


@pytest.mark.parametrize(
    ("name", "tokenizer"), [("auto", "builtin"), ("llama_3", "llama3"), ("chatml", "llama3")]
)
def test_ids_equal_one_call_of_the_tokenizer(name, tokenizer):
    made, rng = text.processor(name, tokenizer=tokenizer), random.Random(0)
    for _ in range(50):
        conversation = random_chat(rng, HARMLESS, 2)
        whole = text_of(made.render(conversation, [PICTURE]))
        expected = made.tokenizer.pretrained(whole, add_special_tokens=False).input_ids
        assert made.sample(conversation, [PICTURE]).tokens.tolist() == expected


def test_ids_equal_one_call_of_sentencepiece():
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(text.MISTRAL_FILE.read_bytes())
    for number in range(8):
        proto.pieces.add(piece=f"<extra_id_{number}>", type=4)
    theirs = SentencePieceProcessor(model_proto=proto.SerializeToString())
    made, rng = text.processor("nvgpt", tokenizer="mistral_v1"), random.Random(0)
    for _ in range(300):
        conversation = random_chat(rng, [*HARMLESS, " " * 7, "\t", "</s>", "the", "re", "==="], 2)
        expected = theirs.encode(text_of(made.render(conversation, [PICTURE])))
        assert made.sample(conversation, [PICTURE]).tokens.tolist() == expected


@pytest.mark.parametrize("tokenizer", ["builtin", "mistral_v1"])
def test_additional_tokens_are_added_and_recognised_in_messages(tokenizer):
    made = text.processor(
        "v1", "model.tokenizer.additional_special_tokens=['<box>','<t7>']", tokenizer=tokenizer
    )
    labels = made.sample(chat("Where?", "<box>at <t7>"), []).labels.tolist()
    assert [labels.count(made.tokenizer.token_id(token)) for token in ("<box>", "<t7>")] == [1, 1]


def test_an_answer_trains_its_end_although_padding_is_eos():
    made = text.processor("v1")
    assert made.sample(chat("a", "b"), []).labels[-1] == made.tokenizer.eos_id


def trained(made, conversation):
    return [
        span.text
        for span in spans(made.sample(conversation, []), made.tokenizer)
        if span.style not in ("plain", "media")
    ]


def test_mask_history_and_train_on_prompt():
    conversation = chat("a", "b", "c", "d")
    assert trained(text.processor("chatml", "model.data.mask_history=true"), conversation) == [
        "d<|im_end|>"
    ]
    made = text.processor("chatml", "model.data.train_on_prompt=true")
    assert trained(made, conversation) == [
        text_of(made.render(conversation, [])).removeprefix("<|im_start|>")
    ]
    pictured = made.sample(chat("<image>", "b", images=["a.jpg"]), [PICTURE])
    assert (pictured.labels == -100).sum() == 4


EMPTY = "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("setting", "expected", "empty_thoughts"),
    [
        ("true", ["<think>hm</think>\nb", EMPTY + "d"], 1),
        ("false", ["b", "d"], 2),
        ("null", ["<think>hm</think>\nb", "d"], 1),
    ],
)
def test_enable_thinking(setting, expected, empty_thoughts):
    made = text.processor("qwen3", f"model.data.enable_thinking={setting}")
    conversation = chat("a", "<think>hm</think>\nb", "c", "d")
    assert trained(made, conversation) == [f"{answer}<|im_end|>" for answer in expected]
    assert text_of(made.render(conversation, [])).count(EMPTY) == empty_thoughts
    conversation.response.append(Message("assistant", "e"))
    assert "hm" not in text_of(made.render(conversation, []))
    assert [answer.removeprefix(EMPTY) for answer in trained(made, conversation)] == [
        "d<|im_end|>",
        "e<|im_end|>",
    ]


SCHEMA = {"name": "add", "parameters": {"type": "object"}}
CALL = '{"name": "add", "arguments": {"x": "é"}}'


@pytest.mark.parametrize(
    ("style", "listing", "call", "result"),
    [
        (
            "default",
            json.dumps(SCHEMA),
            'Action: add\nAction Input: {"x": "é"}',
            "<|im_start|>tool\n7<",
        ),
        (
            "qwen",
            '<tools>\n{"type": "function", "function": {"name": "add"',
            f"<tool_call>\n{CALL}\n</tool_call>",
            "user\n<tool_response>\n7\n</tool_response><",
        ),
        (
            "mistral",
            '[AVAILABLE_TOOLS] [{"type": "function"',
            f"[{CALL}]",
            "[TOOL_RESULTS] 7[/TOOL_RESULTS]",
        ),
    ],
)
def test_tool_formats(style, listing, call, result):
    as_text = json.dumps({"name": "add", "arguments": json.dumps({"x": "é"})})
    prompt = [Message("user", "Add."), Message("function", as_text), Message("observation", "7")]
    conversation = Conversation(
        prompt=prompt,
        response=[Message("assistant", "Seven.")],
        system="Be brief.",
        tools=json.dumps([SCHEMA]),
    )
    made = text.processor("chatml", f"model.data.tool_format={style}")
    whole = text_of(made.render(conversation, []))
    assert (
        whole.startswith("<|im_start|>system\nBe brief.\n\n")
        and listing in whole
        and result in whole
    )
    assert trained(made, conversation) == [f"{call}<|im_end|>", "Seven.<|im_end|>"]
    assert (
        trained(text.processor("auto", f"model.data.tool_format={style}"), conversation)[0]
        == f"{call}<|im_end|>"
    )
    conversation.prompt[1] = Message("function", "{add")
    with pytest.raises(DataError, match="not valid JSON"):
        made.sample(conversation, [])


def test_a_registered_template_with_efficient_eos(monkeypatch):
    monkeypatch.setattr("nemo_mm.utils.plugins.script_registrations", [])
    register_template(Template(name="glm", user="To be replaced: {content}"))
    register_template(
        Template(
            name="glm",
            user="<|user|>{content}<|bot|>",
            special_tokens=("<|user|>", "<|bot|>"),
            efficient_eos=True,
        )
    )
    made = text.processor("glm")
    user, bot, a, b, eos = map(
        made.tokenizer.token_id, ("<|user|>", "<|bot|>", "a", "b", "<|im_end|>")
    )
    sample = made.sample(chat("a", "b", "a", "b"), [])
    assert sample.tokens.tolist() == [user, a, bot, b, user, a, bot, b, eos]
    assert sample.labels.tolist() == [-100, -100, -100, b, eos, -100, -100, b, eos]
    assert made.stop_ids() == {eos}
    with pytest.raises(ConfigError, match="the tokenizer's own"):
        register_template(Template(name="auto"))


TRIMMING = (
    "{{ bos_token }}Today: {{ strftime_now('%d %b %Y') }}\n{% for m in messages %}[{{ m.role }}] "
    "{{ m.content | trim }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
NO_END = (
    "{% for m in messages %}{{ raise_exception('no system') if m.role == 'system' else '' }}"
    "{{ m.role | upper }}: {{ m.content }} {% endfor %}{% if add_generation_prompt %}ASSISTANT:{% "
    "endif %}"
)


def test_auto_follows_a_template_that_trims_and_prints_the_date():
    made = text.processor("auto", chat_template=TRIMMING)
    conversation = chat(" a ", "\nb ", "c", "d", system=" s ")
    expected = (
        "<|im_start|>Today: 26 Jul 2024\n[system] s<|im_end|>\n[user] a<|im_end|>\n"
        "[assistant] b<|im_end|>\n[user] c<|im_end|>\n[assistant] d<|im_end|>\n"
    )
    assert text_of(made.render(conversation, [])) == expected
    assert trained(made, conversation) == [" b<|im_end|>", " d<|im_end|>"]


def test_auto_ends_answers_and_refuses_a_record_that_the_template_refuses():
    made = text.processor("auto", chat_template=NO_END)
    assert trained(made, chat("a", "b")) == [" b<|im_end|>"]
    with pytest.raises(DataError, match=r"no system.*conv_template=FILE.jinja"):
        made.sample(chat("a", "b", system="s"), [])


def test_auto_needs_a_chat_template():
    with pytest.raises(ConfigError, match="has none"):
        text.processor("auto", tokenizer="mistral_v1")
