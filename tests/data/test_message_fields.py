"""The built-in templates write all that a message holds."""

import json

import pytest

from tests.support import text
from tests.support.chats import TOOLS, answer, calling, count, read, result, system, user
from tests.support.datasets import show
from tests.support.samples import GOLDEN, write_records

INPUTS = GOLDEN / "inputs"
ZOOM = '<tool_call>\n{"name": "zoom", "arguments": {"factor": 2}}\n</tool_call>'
TURN = '<tool_call>\n{"name": "turn", "arguments": {"side": "left"}}\n</tool_call>'


def read_file(name, template, *overrides):
    made = text.processor(template, "model.encoder_seq_length=2048", *overrides)
    lines = (INPUTS / f"{name}.jsonl").read_text().splitlines()
    return [read(made, **json.loads(line)) for line in lines]


def test_a_thought_in_its_own_field():
    first, second = read_file("reasoning_field", "qwen3")
    assert first.trained == [
        ["<think>\nThe square spans 8 to 40 of 96 pixels.\n</think>\n\nLeft.<|im_end|>"]
    ]
    assert second.trained == [["<think>\nSeven times thirteen is 91.\n</think>\n\nNo.<|im_end|>"]]
    assert count(first.stats.corrections, "thoughts") == 1


@pytest.mark.parametrize(
    "settings", [["chatml"], ["auto"], ["qwen3", "model.data.enable_thinking=false"]]
)
def test_a_lost_thought_is_counted(settings):
    found = read_file("reasoning_field", *settings)[1]
    assert found.trained == [["No.<|im_end|>"]] and "Seven" not in found.texts[0]
    assert count(found.stats.repairs, "dropped a thought") == 1 and not found.stats.corrections


def test_text_beside_a_call():
    (found,) = read_file("text_beside_call", "chatml", "model.data.tool_format=qwen")
    said = f"The letters are small, so I will zoom in.\n{ZOOM}<|im_end|>"
    assert found.trained == [[said, "It says EXIT.<|im_end|>"]]


def test_calls_in_a_row_are_one_turn():
    both, with_text = read_file("consecutive_calls", "chatml", "model.data.tool_format=qwen")
    assert both.trained == [[f"{ZOOM}\n{TURN}<|im_end|>", "Done.<|im_end|>"]]
    assert "a\n</tool_response>\n<tool_response>\nb" in both.texts[0]
    assert with_text.trained[0][0] == f"I will zoom.\n{ZOOM}<|im_end|>"


def test_each_result_has_its_own_turn():
    found = read_file("consecutive_calls", "chatml")[0]
    assert (
        "tool\na<|im_end|>\n<|im_start|>tool\nb<|im_end|>\n<|im_start|>assistant" in found.texts[0]
    )
    assert count(found.stats.corrections, "results") == 1


@pytest.mark.parametrize("template", ["chatml", "auto"])
def test_rendered_text_gets_its_ids_only_on_request(template):
    start, end = map(
        text.pretrained("builtin").convert_tokens_to_ids, ["<|im_start|>", "<|im_end|>"]
    )
    (as_text,) = read_file("preformatted_text", template)
    assert start not in as_text.samples[0].tokens
    assert count(as_text.stats.warnings, "model.data.parse_special_tokens=true") == 1
    (parsed,) = read_file("preformatted_text", template, "model.data.parse_special_tokens=true")
    tokens = parsed.samples[0].tokens.tolist()
    assert (tokens.count(start), tokens.count(end)) == (2, 2) and not parsed.stats.warnings


@pytest.mark.parametrize("template", ["v1", "llama_2", "llama_3", "nvgpt", "yi", "qwen3", "auto"])
def test_an_untrained_answer_stays_in_the_text(template):
    made = text.processor(template, "model.encoder_seq_length=2048")
    whole, partly = (
        read(made, [user("a"), answer("Wrong.", weight=weight), user("b"), answer("Right.")])
        for weight in (1, 0)
    )
    assert partly.samples[0].tokens.tolist() == whole.samples[0].tokens.tolist()
    assert partly.trained[0] == whole.trained[0][1:]


@pytest.mark.parametrize(
    ("template", "written", "repairs"),
    [
        ("chatml", "\n<|im_start|>system\nBrief.<|im_end|>\n<|im_start|>user\nc", 0),
        ("llama_3", "system<|end_header_id|>\n\nBrief.<|eot_id|><|start_header_id|>user", 0),
        ("v1", " USER: Brief.\n\nc ASSISTANT:", 1),
    ],
)
def test_a_later_system_message(template, written, repairs):
    made = text.processor(template, "model.encoder_seq_length=2048")
    found = read(made, [user("a"), answer("b"), system("Brief."), user("c"), answer("d")])
    assert written in found.texts[0] and count(found.stats.repairs, "later system") == repairs


@pytest.mark.parametrize("template", ["chatml", "auto"])
def test_only_the_assistants_turns_of_a_pair_are_scored(template):
    pair = {
        "prompt": [user("a"), answer("Earlier."), user("b")],
        "chosen": [calling(2), result(2, "EXIT"), answer("Yes.")],
        "rejected": [answer("Hm."), user("Well?"), answer("No.")],
        "tools": TOOLS,
    }
    settings = ["model.data.tool_format=qwen", "model.encoder_seq_length=2048"]
    found = read(text.processor(template, *settings), **pair)
    expected = [f"{said}<|im_end|>" for said in (ZOOM, "Yes.", "Hm.", "No.")]
    assert found.trained == [expected]
    assert "EXIT" in found.texts[0] and "Well?" in found.texts[0]
    settings += [f"model.data.conv_template={template}", "model.objective=dpo"]
    assert show(write_records("a.jsonl", [pair]), *settings)[0]["trained_text"] == expected
