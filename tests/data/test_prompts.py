"""Records as prompts: they need no answer, and their other columns are kept."""

import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nemo_mm.data.groups import stored_record
from tests.support import datasets
from tests.support.samples import noise_image, record, write_records

GRPO = ("model.objective=grpo", "model.grpo.max_completion_length=8")
ASKED = [{"role": "user", "content": "<image>Why?"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "So."}]


def read(path, *overrides):
    noise_image(0).save("0.png")
    data = datasets.run_data(path, *GRPO, *overrides)
    assert not data.corpus.counts("unread")
    return data.corpus.parts[0].samples(0)[0]


@pytest.mark.parametrize(
    ("fields", "columns"),
    [
        ({"prompt": ASKED, "level": 3}, {"level": 3}),
        ({"messages": ASKED, "solution": [1, 2]}, {"solution": [1, 2]}),
        ({"messages": ANSWERED}, {"solution": "So."}),
        ({"messages": ANSWERED, "answer": 4}, {"answer": 4}),
        (record("<image>Why?", label=False, weight=0), {"label": False, "weight": 0}),
        ({"problem": "<image>Why?", "solution": {"a": None}}, {"solution": {"a": None}}),
        ({"prompt": "<image>Why?"}, {}),
        ({"prompt": "<image>Why?", "completion": "So."}, {"completion": "So.", "solution": "So."}),
        ({"question": "<image>Why?", "Answer": ""}, {"Answer": ""}),
        ({"prompt": ASKED, "chosen": "a", "rejected": "b"}, {"chosen": "a", "rejected": "b"}),
    ],
)
def test_every_format_gives_the_start_of_the_training_text(fields, columns):
    sample = read(write_records("a.jsonl", [fields | {"image": "0.png"}]))
    whole = write_records("b.jsonl", [{"messages": ANSWERED, "image": "0.png"}])
    trained = datasets.run_data(whole).corpus.parts[0].samples(0)[0]
    assert (
        sample.tokens.tolist() == trained.tokens[trained.labels < 0][: len(sample.tokens)].tolist()
    )
    assert trained.labels[len(sample.tokens)] >= 0 and not sample.target_count
    stored = stored_record(sample)
    assert stored["columns"] == columns
    assert stored["is_chat"] != isinstance(fields.get("prompt"), str)
    assert stored["conversation"].images == ["0.png"]


def test_a_tables_bytes_and_dates_reach_the_rewards():
    row = {"prompt": "Why?", "mask": b"\x00\xff", "day": datetime.date(2020, 1, 2)}
    pq.write_table(pa.Table.from_pylist([row]), "a.parquet")
    sample = read("a.parquet", "model.data.ignore_fields=[mask]")
    assert stored_record(sample)["columns"] == {"mask": b"\x00\xff", "day": "2020-01-02"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": ANSWERED, "image": "0.png"}, "ends with the start of an answer"),
        ({"prompt": "Why? " * 2000}, "a completion of up to 8 exceed"),
    ],
)
def test_a_prompt_that_cannot_be_continued_is_named(fields, words):
    noise_image(0).save("0.png")
    path = write_records("a.jsonl", [fields])
    assert words in datasets.only_problem(path, *GRPO)["message"]


def test_an_image_that_the_model_would_not_see_stops_the_run():
    noise_image(0).save("0.png")
    path = write_records("a.jsonl", [{"prompt": "Why?", "snapshot": "0.png"}])
    assert "model.data.images=snapshot" in datasets.check(path, *GRPO)["would_stop"]
