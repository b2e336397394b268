"""Records as other tools write them give the text, media and loss that their authors meant."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.support.datasets import check, only_problem, show
from tests.support.samples import GOLDEN, noise_image, record, write_records

PAIRS = "model.objective=dpo"


@pytest.fixture(autouse=True)
def _inputs():
    shutil.copytree(GOLDEN / "inputs", ".", dirs_exist_ok=True)


def read(source, *overrides):
    """What `data show` gives for a file, or for one record, which `data check` must let pass."""
    path = source if isinstance(source, str) else write_records("data.jsonl", [source])
    settings = ("model.data.image_folder=.", "model.data.conv_template=chatml", *overrides)
    report = check(path, *settings)
    assert (report["problems"], report["would_stop"], report["warnings"]) == ([], None, [])
    return show(path, *settings)


def trained(line):
    return [text.removesuffix("\n").removesuffix("<|im_end|>") for text in line["trained_text"]]


def asked(line):
    """The questions, with `<image>` in the place of the tokens of an image or a video."""
    text = re.sub(r"<extra_id_4>(<extra_id_\d>)*?<extra_id_5>", "<image>", line["text"])
    return [part.partition("<|im_end|>")[0] for part in text.split("<|im_start|>user\n")[1:]]


def chat(*texts, **fields):
    """A text is a message of the role whose turn it is. An object stands as it is."""
    messages = [
        text if isinstance(text, dict) else {"role": ("user", "assistant")[at % 2], "content": text}
        for at, text in enumerate(texts)
    ]
    return {"messages": messages, **fields}


def answer(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def png(seed):
    noise_image(seed).save(file := io.BytesIO(), "png")
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("file", "at", "kept", "learnt"),
    [
        ("weight_zero.jsonl", 0, "It is green.", "It is red."),
        ("loss_false.jsonl", 0, "It is green.", "It is red."),
        ("loss_false.jsonl", 1, "Five.", "Four."),
        ("prompt_history.jsonl", 0, "Five.", "Four."),
    ],
)
def test_an_untrained_answer_stays_in_the_text(file, at, kept, learnt):
    line = read(file)[at]
    assert kept in line["text"] and trained(line) == [learnt]
    counts = check(file, "model.data.image_folder=.")["answers"]
    assert counts["trained"] == counts["untrained"] == len(read(file))


@pytest.mark.parametrize(
    "flag",
    [{"weight": 0.0}, {"Weight": "0"}, {"loss": "false"}, {"loss_scale": 0}, {"masked": True}],
)
def test_each_spelling_of_the_flag_counts_on_the_last_answer_too(flag):
    (line,) = read(chat("a", "First.", "b", answer("Second.", **flag)))
    assert trained(line) == ["First."]


def test_unwanted_answers_are_left_out_and_counted_however_many_they_are():
    report = check("kto_label.jsonl")
    assert (report["usable"], report["would_stop"]) == (1, None)
    assert [(p["index"], p["left_out"]) for p in report["problems"]] == [(1, True), (2, True)]
    assert "'label' is false" in report["problems"][0]["message"]
    assert "'kto_tag' is false" in report["problems"][1]["message"]
    assert ["Four." in line["text"] for line in show("kto_label.jsonl")] == [True]


@pytest.mark.parametrize(
    "item",
    [chat("Is it red?", "No.", label=False), chat("Which class?", "A cat.", label=0)],
    ids=["the answer itself", "a class"],
)
def test_a_label_that_is_no_verdict_leaves_nothing_out(item):
    report = check(write_records("data.jsonl", [item]))
    assert (report["usable"], report["would_stop"]) == (1, None)


@pytest.mark.parametrize(
    ("file", "images", "questions", "answers"),
    [
        ("image_path_column.jsonl", ["red.png"], ["<image>\nName the colour."], ["Red."]),
        ("img_tag_pair.jsonl", ["red.png"], ["Picture 1: <image>\nName the colour."], ["Red."]),
        (
            "context_column.jsonl",
            [],
            ["When does the shop open?\nThe shop opens at nine and shuts at five."],
            ["At nine."],
        ),
        (
            "query_response.jsonl",
            ["red.png"],
            ["Ready?", "<image>And its side?"],
            ["Yes.", "The left."],
        ),
        ("empty_image_struct.jsonl", [], ["Hi"], ["Hello."]),
    ],
)
def test_a_file_gives_its_images_questions_and_answers(file, images, questions, answers):
    (line,) = read(file)
    assert (line["images"], asked(line), trained(line)) == (images, questions, answers)


def test_the_cauldron_gives_one_image_and_two_rounds():
    (line,) = read("texts_column.parquet")
    assert (len(line["images"]), len(asked(line)), len(trained(line))) == (1, 2, 2)


def test_a_flat_list_of_frames_is_one_video():
    (line,) = read("frames_flat.jsonl")
    assert line["videos"] == [[f"frames/{number}.png" for number in (1, 2, 3, 4)]]


def test_a_video_takes_the_place_of_an_image_placeholder():
    (line,) = read("video_image_tag.jsonl")
    assert (line["videos"], line["images"]) == (["three_colours.mp4"], [])
    assert asked(line) == ["<image>\nWhich colour is last?"]
    report = check("video_image_tag.jsonl", "model.data.image_folder=.")
    assert report["repairs"] == {"read <image> as <video>": 1}
    assert report["media"] == {"image": 0, "video": 1, "audio": 0}


# The image is 96 by 48, and the box is [8, 8, 40, 40]. Padding adds 24 rows above and below. The
# tower's own resizing keeps the middle 48 columns, from 24 to 72.
@pytest.mark.parametrize(
    ("settings", "box"),
    [
        (["image_aspect_ratio=pad"], [83, 333, 417, 667]),
        (["image_aspect_ratio=pad", "norm_bbox=norm1"], [0.083, 0.333, 0.417, 0.667]),
        (["image_aspect_ratio=square"], [0, 167, 333, 833]),
    ],
)
def test_a_box_follows_padding_and_cropping(settings, box):
    (line,) = read("grounding_objects.jsonl", *(f"model.data.{key}" for key in settings))
    assert asked(line) == ["<image>Find the red square."]
    assert json.loads(trained(line)[0]) == box


def test_a_box_that_the_crop_removes_is_left_out():
    item = json.loads(Path("grounding_objects.jsonl").read_text())
    item["objects"]["bbox"] = [[0, 0, 10, 10]]
    settings = ("model.data.image_folder=.", "model.data.image_aspect_ratio=square")
    problem = only_problem(write_records("data.jsonl", [item]), *settings)
    assert problem["left_out"] and "image_aspect_ratio=pad" in problem["message"]


QUESTION = {"type": "text", "text": "Which?"}
FORMS = {
    "images on a message": (
        chat({"role": "user", "content": "Which?", "images": ["red.png"]}, "A."),
        ["red.png"],
        "<image>\nWhich?",
    ),
    "numbered images": (
        {"question": "<image 2> or <image 1>?", "answer": "A."}
        | {"image_1": "red.png", "image_2": "frames/1.png", "image_3": None},
        ["frames/1.png", "red.png"],
        "<image> or <image>?",
    ),
    "choices": (
        {"question": "Which?", "choices": ["red", "blue"], "answer": "A."},
        [],
        "Which?\nA. red\nB. blue",
    ),
    "an index on image parts": (
        chat(
            [{"type": "image", "index": 1}, {"type": "image", "index": 0}, QUESTION],
            "A.",
            images=["red.png", "frames/1.png"],
        ),
        ["frames/1.png", "red.png"],
        "<image>\n<image>\nWhich?",
    ),
    "two images without placeholders": (
        record("Which?", "A.", images=["red.png", "frames/1.png"]),
        ["red.png", "frames/1.png"],
        "<image>\n<image>\nWhich?",
    ),
    "LLaMA-Factory's parts": (
        chat(
            [{"type": "image_url", "value": "red.png"}, {"type": "text", "value": "Which?"}],
            [{"type": "text", "value": "A."}],
        ),
        ["red.png"],
        "<image>\nWhich?",
    ),
    "a prompt and a caption": (
        {"file_name": "red.png", "prompt": "Which?", "caption": "A."},
        ["red.png"],
        "<image>\nWhich?",
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_record_gives_its_images_and_its_question(form):
    item, images, question = FORMS[form]
    (line,) = read(item)
    assert (line["images"], asked(line), trained(line)) == (images, [question], ["A."])


def test_a_caption_is_trained_after_its_image():
    (line,) = read({"image": "red.png", "caption": "A red square."})
    assert line["images"] == ["red.png"] and "A red square." in "".join(line["trained_text"])


def test_a_numbered_answer_becomes_a_letter_only_when_the_choices_are_named():
    item = {"question": "Which?", "choices": ["red", "blue"], "answer": 1}
    assert "model.data.choices=choices" in check(write_records("a.jsonl", [item]))["would_stop"]
    assert trained(read(item, "model.data.choices=choices")[0]) == ["B"]


def test_a_boolean_answer_is_spelt_out():
    assert trained(read({"question": "Is it red?", "answer": False})[0]) == ["false"]


def test_a_later_system_message_keeps_its_place():
    system = {"role": "system", "content": "Now in French."}
    messages = chat("a", "One.")["messages"] + [system] + chat("b", "Deux.")["messages"]
    (line,) = read({"messages": messages})
    assert line["text"].index("One.") < line["text"].index("Now in") < line["text"].index("Deux.")
    assert trained(line) == ["One.", "Deux."]


SCHEMA = {"type": "object", "properties": {"factor": {"type": "integer"}}}
ZOOM = {"name": "zoom", "arguments": {"factor": 2}}
IMAGE = png(0)
OPENAI = chat(
    {"role": "system", "content": "Be brief."},
    {
        "role": "user",
        "content": [
            {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE}"}},
            QUESTION,
        ],
    },
    answer("Closer.", tool_calls=[{"type": "function", "function": ZOOM}]),
    {"role": "tool", "content": '{"ok": true}'},
    answer("A."),
    tools=[{"name": "zoom", "parameters": SCHEMA}],
)
SYSTEM, USER, _, RESULT, LAST = OPENAI["messages"]
VENDORS = {
    "the old function_call": chat(
        SYSTEM,
        USER,
        answer("Closer.", function_call=ZOOM | {"arguments": '{"factor": 2}'}),
        {"role": "function", "name": "zoom", "content": {"ok": True}},
        LAST,
        functions=OPENAI["tools"],
    ),
    "ms-swift": chat(
        SYSTEM,
        USER,
        answer("Closer."),
        {"role": "tool_call", "content": json.dumps(ZOOM)},
        RESULT | {"role": "tool_response"},
        LAST,
        tools=json.dumps(OPENAI["tools"]),
    ),
    "Anthropic": chat(
        [
            {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": IMAGE},
            },
            QUESTION,
        ],
        [
            {"type": "text", "text": "Closer."},
            {"type": "tool_use", "id": "t", "name": "zoom", "input": {"factor": 2}},
        ],
        [{"type": "tool_result", "tool_use_id": "t", "content": '{"ok": true}'}],
        "A.",
        system=[{"type": "text", "text": "Be brief."}],
        tools=[{"name": "zoom", "input_schema": SCHEMA}],
    ),
    "Gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": OPENAI["tools"]}],
        "contents": [
            {
                "role": "user",
                "parts": [
                    {"inlineData": {"mimeType": "image/png", "data": IMAGE}},
                    {"text": "Which?"},
                ],
            },
            {
                "role": "model",
                "parts": [
                    {"text": "Closer."},
                    {"functionCall": {"name": "zoom", "args": {"factor": 2}}},
                ],
            },
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": "zoom", "response": {"ok": True}}}],
            },
            {"role": "model", "parts": [{"text": "A."}]},
        ],
    },
}


@pytest.mark.parametrize("vendor", VENDORS)
def test_each_vendor_writes_the_same_conversation(vendor):
    (expected,), (found,) = read(OPENAI), read(VENDORS[vendor])
    call = 'Action: zoom\nAction Input: {"factor": 2}'
    assert trained(expected) == [f"Closer.\n{call}", "A."]
    for key in ("text", "trained_text", "tokens"):
        assert found[key] == expected[key]


@pytest.mark.parametrize(
    "source",
    [
        "rejected_response.jsonl",
        {"query": "Colour?", "response": "It is red.", "rejected_response": "It is green."},
        {
            "input": chat("Colour?", parallel_tool_calls=True),
            "preferred_output": [answer("It is red.")],
            "non_preferred_output": [answer("It is green.")],
        },
        chat(
            "Colour?", "It is red.", rejected_messages=chat("Colour?", "It is green.")["messages"]
        ),
    ],
    ids=["ms-swift", "ms-swift's query", "OpenAI", "rejected messages"],
)
def test_each_form_of_a_pair(source):
    (line,) = read(source, PAIRS)
    assert (line["chosen"], line["rejected"]) == ("It is red.", "It is green.")


def test_sides_that_differ_in_several_messages_score_only_the_assistant():
    call = answer("", tool_calls=[{"function": ZOOM}])
    item = {
        "prompt": chat("Read it.")["messages"],
        "chosen": [call, {"role": "tool", "content": "EXIT"}, answer("It says so.")],
        "rejected": [answer("I cannot.")],
    }
    (line,) = read(item, PAIRS)
    scored = "".join(line["trained_text"])
    assert "EXIT" in line["text"] and "EXIT" not in scored
    for text in ("zoom", "It says so.", "I cannot."):
        assert text in scored
