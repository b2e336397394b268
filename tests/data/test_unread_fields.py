"""No field is lost in silence, and `data check` stops exactly where `train` does."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data.test_record_kinds import FORMS, OPENAI, VENDORS, answer, chat
from tests.support.commands import nemo_mm
from tests.support.datasets import check, show
from tests.support.samples import GOLDEN, record, write_audio, write_records

HERE = "model.data.image_folder=."
QA = {"question": "Which colour?", "answer": "Red."}


@pytest.fixture(autouse=True)
def _inputs():
    shutil.copytree(GOLDEN / "inputs", ".", dirs_exist_ok=True)


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            yield from objects_in(item)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_an_unknown_field_anywhere_is_used_or_named(objective):
    """Each object of each record in turn gains a field, with a name and a value of its own."""
    rng = random.Random(0)
    if objective == "sft":
        stems = "weight_zero loss_false prompt_history reasoning_field text_beside_call one_call "
        stems += "consecutive_calls query_response grounding_objects empty_image_struct"
        sound = [OPENAI, *VENDORS.values(), *(form[0] for form in FORMS.values()), QA]
        sound += [{"text": "A text."}, {"prompt": "a", "completion": "b"}]
        sound += [{"texts": [{"user": "a", "assistant": "b"}]}]
    else:
        stems = "rejected_response"
        sound = [
            {"chosen": chat("a", "b")["messages"], "rejected": chat("a", "c")["messages"]},
            {"input": chat("a"), "preferred_output": [answer("b")]}
            | {"non_preferred_output": [answer("c")]},
            record(
                "a", chosen={"from": "gpt", "value": "b"}, rejected={"from": "gpt", "value": "c"}
            ),
        ]
    for stem in stems.split():
        sound += map(json.loads, Path(f"{stem}.jsonl").read_text().splitlines())
    records = []
    for item in sound:
        for at in range(len(list(objects_in(item)))):
            records.append(changed := json.loads(json.dumps(item)))
            word = f"zq{len(records) - 1}z"
            value = rng.choice([word, [word], {"note": word}, [{"note": word}], f"A {word} text."])
            list(objects_in(changed))[at][f"{rng.choice(['', 'my_', 'X-'])}{word}"] = value
    settings = (HERE, f"model.objective={objective}", "model.data.conv_template=chatml")
    settings += ("model.encoder_seq_length=2048",)
    path = write_records("data.jsonl", records)
    report = check(path, *settings)
    names = " ".join(field["name"] for field in report["unread"] if field["level"] != "harmless")
    texts = {line["index"]: line["text"] for line in show(path, *settings)}
    texts |= {problem["index"]: problem["message"] for problem in report["problems"]}
    lost = [item for at, item in enumerate(records) if f"zq{at}z" not in names + texts[at]]
    assert not lost, json.dumps(lost)
    assert len(records) > 2 * len(sound)


STOPPING = {
    "the only image": (QA | {"scan": "red.png"}, "scan", "model.data.images=scan"),
    "the only video": (QA | {"clip": ["three_colours.mp4"]}, "clip", "model.data.videos=clip"),
    "a part of the question": (
        QA | {"passage": "It is red."},
        "passage",
        "model.data.query=passage",
    ),
    "a flag of the record": (QA | {"train": False}, "train", "model.data.kto_tag=train"),
    "a weight": (chat("a", answer("b", weight=0.5)), "messages.weight", None),
    "a flag of a part": (
        chat("a", [{"type": "text", "text": "b", "train": False}]),
        "messages.content.train",
        None,
    ),
}


@pytest.mark.parametrize("case", STOPPING)
def test_a_field_that_would_change_the_training_stops_it_until_mapped_or_ignored(case):
    item, name, setting = STOPPING[case]
    path = write_records("data.jsonl", [item, item, QA])
    reason = check(path, HERE)["would_stop"]
    assert f"'{name}' (2 records)" in reason and f"ignore_fields=[{name}]" in reason
    ignoring = check(path, HERE, f"model.data.ignore_fields=[{name}]")
    assert (ignoring["would_stop"], ignoring["warnings"], ignoring["usable"]) == (None, [], 3)
    if setting:
        assert setting in reason and check(path, HERE, setting)["would_stop"] is None
        assert show(path, HERE, setting) != show(path, HERE)


def test_other_columns_change_nothing_and_only_unknown_ones_are_warned_of():
    item = record("<image>\nWhich?", "Red.", image="red.png")
    extras = {"id": "red.png", "source": "web", "width": 96, "score": 0.3, "weight": 70, "x": None}
    plain, more = write_records("a.jsonl", [item]), write_records("b.jsonl", [item | extras])
    assert show(more, HERE)[0] | {"file": ""} == show(plain, HERE)[0] | {"file": ""}
    report = check(more, HERE)
    levels = {field["name"]: field["level"] for field in report["unread"]}
    assert levels == dict.fromkeys(("id", "source", "width"), "harmless") | {
        "score": "warning",
        "weight": "warning",
    }
    assert report["would_stop"] is None and len(report["warnings"]) == 2
    assert check(more, HERE, "model.data.ignore_fields=['*']")["warnings"] == []


@pytest.mark.parametrize(
    ("item", "extras"),
    [
        (QA, {"options": {"temperature": 1}, "table": "t3", "a": 1, "source": "page.png"}),
        ({"text": "A text."}, {"rejected_response": "No.", "caption": "A note.", "turns": 2}),
        ({"chosen": "It is red.", "rejected": "It is blue."}, {"user": "bo", "chat": 1}),
        ({"chosen": "It is red.", "rejected": "It is blue."}, {"query": "It", "texts": ["a"]}),
    ],
)
def test_a_column_that_only_looks_like_a_known_one_changes_nothing(item, extras):
    path = write_records("data.jsonl", [item, item | extras])
    plain, more = show(path)
    assert more == plain | {"index": 1} and check(path)["would_stop"] is None


def test_an_ignored_flag_is_not_read():
    (line,) = show("weight_zero.jsonl", HERE, "model.data.ignore_fields=[messages.weight]")
    assert len(line["trained_text"]) == 2


PAIR = {"prompt": "a", "chosen": "b", "rejected": "c"}


@pytest.mark.parametrize(
    ("item", "objective", "way_out"),
    [
        (PAIR, "sft", "Set model.objective=dpo"),
        (QA, "dpo", "set model.objective=sft"),
        (QA | {"scan": "red.png"}, "sft", "model.data.images=scan"),
        (QA | {"audio": "a.wav"}, "sft", "model.mm_cfg.audio_encoder"),
    ],
)
def test_check_and_train_stop_with_one_message(item, objective, way_out):
    write_audio("a.wav", np.zeros((1600, 1)), 16000)
    settings = ["+conf=demo", f"model.objective={objective}", HERE]
    settings.append(f"model.data.data_path={write_records('data.jsonl', [item] * 4)}")
    reason = json.loads(nemo_mm("data", "check", "--json", *settings, status=1).out)["would_stop"]
    assert way_out in reason and "skip_bad_records" not in reason
    assert reason in " ".join(nemo_mm("train", *settings, status=1).err.split())


def test_the_advice_for_pairs_under_sft_works():
    path = write_records(
        "data.jsonl",
        [
            PAIR,
            {"prompt": chat("a")["messages"], "chosen": [answer("b")], "rejected": [answer("c")]},
        ],
    )
    settings = ("model.data.ranking=false", "model.data.response=chosen")
    assert check(path, *settings)["would_stop"] is None
    assert ["b" in line["trained_text"][0] for line in show(path, *settings)] == [True, True]


def test_show_fails_when_nothing_is_usable():
    path = write_records("data.jsonl", [{"a": 1}])
    output = nemo_mm("data", "show", "+conf=demo", f"model.data.data_path={path}", status=1)
    assert "No record of" in output.err


@pytest.mark.parametrize("item", [QA, PAIR])
def test_check_and_show_count_tokens_alike(item):
    path = write_records("data.jsonl", [item])
    assert check(path)["lengths"]["max"] == show(path)[0]["tokens"]
