"""KTO's data: labels in each tool's spelling, pairs as two samples, and each sample's partner."""

from pathlib import Path

import numpy as np
import pytest

from nemo_mm.data.dataset import open_run_data
from nemo_mm.data.partners import Partners, draw_partners
from tests.support import datasets
from tests.support.samples import noise_image, write_records

KTO = "model.objective=kto"


def said(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]


def rated(records, *options):
    lines = datasets.show(write_records("a.jsonl", records), KTO, *options)
    return [("".join(line["trained_text"]).partition("<")[0], line["label"]) for line in lines]


def test_each_tools_spelling_of_a_label_is_read():
    question, answer = said("Why?", "No.")
    records = [
        {"prompt": "Why?", "completion": "No.", "label": False},
        {"prompt": [question], "completion": [answer], "label": 0},
        {"messages": said("Who?", "I.", "Why?", "No."), "label": "False"},
        {"instruction": "Why?", "output": "No.", "kto_tag": False, "label": "a class"},
    ]
    assert rated(records) == [("No.", False)] * 4
    records = [{"question": "Why?", "answer": "So.", "good": 1}]
    assert rated(records, "model.data.kto_tag=good") == [("So.", True)]
    Path("a.csv").write_text("prompt,completion,label\nWhy?,So.,TRUE\nWhy?,No.,false\n")
    assert [line["label"] for line in datasets.show("a.csv", KTO)] == [True, False]


def test_a_pair_becomes_two_samples():
    records = [
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
        {"messages": said("Why?", "So."), "rejected_response": "No."},
        {"chosen": said("Why?", "So."), "rejected": said("Why?", "No.", "Sure?", "Yes.")},
    ]
    assert rated(records) == [("So.", True), ("No.", False)] * 3
    report = datasets.check("a.jsonl", KTO)
    assert (report["usable"], report["would_stop"], report["warnings"]) == (6, None, [])


def test_calls_of_tools_belong_to_the_rated_reply():
    call = {"from": "function_call", "value": '{"name": "add", "arguments": {}}'}
    turns = [
        ("human", "Who?"),
        ("gpt", "I."),
        ("human", "Sum?"),
        ("observation", "4"),
        ("gpt", "Four."),
    ]
    messages = [{"from": role, "value": text} for role, text in turns]
    messages.insert(3, call)
    path = write_records("a.jsonl", [{"conversations": messages, "label": True}])
    ((calling, answer),) = (line["trained_text"] for line in datasets.show(path, KTO))
    assert "add" in calling and answer.startswith("Four.")


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": said("Why?", "So.")}, "it has no 'label'"),
        ({"messages": said("Why?", "So."), "label": "maybe"}, "must be true or false"),
        ({"text": "A story.", "label": True}, "takes a prompt and an answer"),
    ],
)
def test_a_record_that_cannot_be_rated_is_named(record, words):
    assert words in datasets.only_problem(write_records("a.jsonl", [record]), KTO)["message"]


def test_the_balance_is_reported_and_other_objectives_point_to_kto():
    records = [{"messages": said("Why?", "So."), "label": at == 0} for at in range(4)]
    path = write_records("a.jsonl", records)
    report = datasets.check(path, KTO)
    assert (report["answers"]["desirable"], report["answers"]["undesirable"]) == (1, 3)
    assert "desirable_weight to between 3 and 4." in report["warnings"][0]
    assert datasets.check(path, KTO, "model.kto.desirable_weight=4")["warnings"] == []
    assert "model.objective=kto" in datasets.check(path)["problems"][0]["message"]
    assert "model.objective=kto" in datasets.check(path, "model.objective=dpo")["would_stop"]


@pytest.mark.parametrize("seed", range(5))
def test_a_partner_is_of_another_record_and_follows_the_seed(seed):
    rng = np.random.default_rng(seed)
    uneven, pairs = np.append(rng.integers(0, 2 + 9 * seed, 40), [0, 1]), np.arange(40) // 2
    for records in (uneven, pairs):
        assert (records[draw_partners(records, seed)] != records).all()
    assert sorted(draw_partners(pairs, seed)) == list(range(40))
    assert (draw_partners(pairs, seed) != draw_partners(pairs, seed + 1)).any()


def test_a_held_out_pair_stays_whole_and_a_partners_answer_is_cut_to_fit():
    noise_image(0).save("0.png")
    pairs = [
        {"question": "<image>" + "?" * 9 * at, "chosen": "a" * (99 - 9 * at), "rejected": "b"}
        | {"image": "0.png"}
        for at in range(10)
    ]
    options = ("model.data.valid_size=6", "model.encoder_seq_length=150")
    model, processor = datasets.prepared(write_records("a.jsonl", pairs), KTO, *options)
    data = open_run_data(model, processor, takes_pairs=False)
    assert np.unique(data.validation // 2, return_counts=True)[1].tolist() == [2, 2, 2]
    partners, lengths = Partners(data, model), []
    for item, partner in partners.of(np.arange(20)).items():
        assert item // 2 != partner // 2 and (item in data.validation) == (
            partner in data.validation
        )
        own, other = (data.corpus.parts[0].samples(at)[0] for at in (item, partner))
        found = partners.mismatched(own, partner)
        prompt, answer = own.tokens[own.labels < 0], other.tokens[other.labels >= 0]
        assert found.tokens.tolist() == [*prompt, *answer][:150] and found.media == own.media
        lengths.append(len(prompt) + len(answer))
    assert max(lengths) > 150
