import base64
import io
import json
from pathlib import Path

import pytest

from nemo_mm.config.data_schema import Columns
from nemo_mm.data import open_media, register_converter
from nemo_mm.data.conversation import Conversation, Message
from nemo_mm.data.formats.converters import CONVERTERS
from nemo_mm.errors import DataError
from tests.support import datasets
from tests.support.datasets import convert, texts
from tests.support.samples import golden, noise_image, record, write_records

GOLDEN = golden("datasets/converters.json")


def located(names, store):
    if isinstance(names, list):
        return [located(name, store) for name in names] or None
    return f"{GOLDEN['dataset_dir']}/{names}" if store.find(names) else names


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["id"])
def test_golden_converters(case):
    for name in GOLDEN["existing_files"]:
        path = Path(GOLDEN["dataset_dir"], name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    columns, store = Columns(**case["attr"]), open_media(GOLDEN["dataset_dir"])
    if case["expected"] is None:
        with pytest.raises(DataError):
            CONVERTERS[columns.formatting](case["record"], columns)
        return
    found = CONVERTERS[columns.formatting](case["record"], columns)
    messages = {
        part: [{"role": m.role, "content": m.content} for m in getattr(found, part)]
        for part in ("prompt", "response")
    }
    media = {kind: located(getattr(found, kind), store) for kind in ("images", "videos", "audios")}
    assert messages | media | {"system": found.system, "tools": found.tools} == case["expected"]


def said(conversation):
    return [message.content for message in [*conversation.prompt, *conversation.response]]


def turn(role, content):
    return {"role": role, "content": content}


Q, A, B = turn("user", "q"), turn("assistant", "a"), turn("assistant", "b")


@pytest.mark.parametrize(
    ("value", "expected", "is_raw"),
    [
        ({"Question ": "q", "ANSWER": 4}, ["q", "4"], False),
        ({"instruction": "q", "input": float("nan"), "output": "a"}, ["q", "a"], False),
        ({"instruction": "[1]", "output": "[2, 3]"}, ["[1]", "[2, 3]"], False),
        ({"instruction": "q", "output": json.dumps(A)}, ["q", json.dumps(A)], False),
        ({"prompt": "q", "completion": " a"}, ["q", " a"], True),
        ({"prompt": [Q], "completion": [A]}, ["q", "a"], False),
        ({"text": "A page about <video>."}, ["A page about <video>."], True),
        ({"messages": json.dumps([Q, A])}, ["q", "a"], False),
        ({"messages": repr([Q, A])}, ["q", "a"], False),
        (
            {"messages": [turn("developer", "s"), turn(" Human", "q"), turn("GPT", "a")]},
            ["q", "a"],
            False,
        ),
        ({"messages": [Q, turn("assistant", " "), Q, A]}, ["q\nq", "a"], False),
        ({"messages": [Q, A], "chosen": None, "rejected": None}, ["q", "a"], False),
        ({"messages": None, "instruction": "q", "output": "a"}, ["q", "a"], False),
        ({"instruction": "q", "chosen": "a", "rejected": "b"}, ["q", "a", "b"], False),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, ["q", "a", "b"], True),
        ({"chosen": "It is red", "rejected": "It is blue"}, ["It is", " red", " blue"], True),
        ({"prompt": [Q], "chosen": [A], "rejected": [B]}, ["q", "a", "b"], False),
        ({"prompt": "other", "chosen": [Q, A], "rejected": [Q, B]}, ["q", "a", "b"], False),
        ({"messages": [Q], "chosen": "a", "rejected": "b"}, ["q", "a", "b"], False),
    ],
)
def test_formats_are_recognised(value, expected, is_raw):
    conversation = convert(value)
    assert (said(conversation), conversation.raw) == (expected, is_raw)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"q": "x", "a": "y"}, "no known format has the fields"),
        ({"instruction": "q"}, "'output' is missing"),
        ({"messages": [Q, "a"]}, "a message must be an object"),
        ({"messages": [Q, turn("assistant", None)]}, "text of a message is missing"),
        ({"messages": [Q, A, turn("tool", "r"), Q, A]}, "message 4 has the role user"),
        ({"messages": '[{"role": "user", "con'}, "not valid JSON"),
        (
            {"messages": [Q, A, turn("user", "<image>")], "image": "a.png"},
            "placeholder but no answer",
        ),
        ({"messages": [turn("user", [{"type": "file"}]), A]}, "content part of the type 'file'"),
    ],
)
def test_what_fits_no_format_is_named(value, words):
    with pytest.raises(DataError, match=words):
        convert(value)


def test_column_and_tag_mapping():
    chat = [{"who": "me", "says": "<image>"}, {"who": "it", "says": "a"}]
    options = {
        "messages": "log",
        "role_tag": "who",
        "content_tag": "says",
        "user_tag": "me",
        "assistant_tag": "it",
    }
    found = convert({"log": chat, "photo": "p.png", "image": "no.png"}, images="photo", **options)
    assert (said(found), found.images) == (["<image>", "a"], ["p.png"])


def test_a_mapped_column_that_no_record_has_is_refused():
    with pytest.raises(DataError, match=r"'sistem', which model\.data\.system names"):
        datasets.check(
            write_records("a.json", [record("q", "a", system="s")]), "model.data.system=sistem"
        )


def test_steerlm_tags():
    tags = (
        """<img src="/any/where/a.jpg"> and <IMG alt='x' src='C:\\in\\b.png' width=3/>"""
        " or <img src=c.png/>"
    )
    turns = [
        {"from": "User", "value": tags},
        {"from": "Assistant", "value": '<img src="d">', "label": "quality:1"},
    ]
    found = convert({"conversations": turns, "image": "no.png"})
    assert (said(found), found.images) == (
        ["<image> and <image> or <image>", '<img src="d">'],
        ["a.jpg", "b.png", "c.png"],
    )
    assert found.response[0].label == "quality:1"
    assert said(convert(record(tags, "HTML."), path="mix.json"))[0] == tags


def test_openai_content_parts_with_embedded_pictures():
    noise_image(0).save("a.png")
    noise_image(1).save(file := io.BytesIO(), "PNG")
    address = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": address}},
        {"type": "text", "text": "and"},
        {"type": "image", "image": "a.png"},
    ]
    records = [
        {"messages": [turn("user", parts), turn("assistant", [{"type": "text", "text": "a"}])]},
        {"messages": [turn("user", [{"type": "image", "text": None}]), A], "images": ["a.png"]},
        {
            "messages": [
                turn("user", [{"type": "image_url", "image_url": "https://example.com/a.png"}]),
                A,
            ]
        },
    ]
    path = write_records("a.jsonl", records)
    assert [line["images"] for line in datasets.show(path)] == [["(embedded)", "a.png"], ["a.png"]]
    assert "download it" in datasets.only_problem(path)["message"]


def test_plain_text_rows_end_with_eos_except_when_interleaved():
    path = write_records("a.jsonl", [{"text": "One two."}])
    assert datasets.texts(path) == ["One two.<extra_id_7>"]
    assert datasets.texts(path, "model.data.conv_template=interleaved") == ["One two."]


PLUGIN = """
from nemo_mm.data import Conversation, Message, Template, register_converter, register_template

def riddle(record, settings):
    question, answer = Message("user", record["riddle"]), Message("assistant", record["key"])
    return Conversation(prompt=[question], response=[answer])

def twice_or_never(record):
    return None if record["riddle"] == "skip" else [record, record | {"riddle": "again"}]

register_converter("riddle", riddle)
register_template(Template(name="arrows", user="{content} =>", answer=" {content}<extra_id_7>"))
"""


def test_a_plugin_with_a_converter_a_template_and_a_hook():
    from tests.support.commands import nemo_mm

    Path("mine.py").write_text(PLUGIN)
    write_records("a.json", [{"riddle": "q", "key": "a"}, {"riddle": "skip"}, {"riddle": "r"}])
    options = [
        "plugins=[mine.py]",
        "formatting=riddle",
        "conv_template=arrows",
        "data_path=a.json",
        "pre_tokenization_hook=mine.py:twice_or_never",
    ]
    output = nemo_mm(
        "data", "show", "--json", "+conf=demo", *(f"model.data.{option}" for option in options)
    )
    assert [json.loads(line)["text"] for line in output.out.splitlines()] == [
        "q => a<extra_id_7>",
        "again => a<extra_id_7>",
    ]
    assert "record 2" in output.err and "raised KeyError('key')" in output.err


def test_a_registered_converter_replaces_a_built_in_one(monkeypatch):
    def convert(record, dataset):
        return Conversation(prompt=[Message("user", "q")], response=[Message("assistant", "mine")])

    monkeypatch.setattr("nemo_mm.utils.plugins.script_registrations", [])
    path = write_records("a.json", [{"instruction": "q", "output": "theirs"}])
    assert "theirs" in texts(path, "model.data.formatting=alpaca")[0]
    register_converter("alpaca", convert)
    assert "mine" in texts(path, "model.data.formatting=alpaca")[0]
