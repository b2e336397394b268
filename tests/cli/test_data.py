"""`nemo-mm data check`, `show` and `prepare`."""

import csv
import json
import os
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.support.commands import NEMO_MM, nemo_mm, run
from tests.support.models import downloaded
from tests.support.samples import noise_image, record, write_records

HOSTILE = "</pre><script>alert(1)</script> [bold]x[/bold] \x1b[2J"


@pytest.fixture
def data():
    noise_image(0).save("<b>.png")
    Path("broken.png").write_text("<html>")
    records = [
        record("<image>\nWhy?", HOSTILE, image="<b>.png"),
        record("<image>\nWhy?", "So.", image="broken.png"),
        record("Why?", "So.", "And?"),
        record("Why?", "So. " * 99),
        {"colour": "red"},
    ]
    path = write_records("data.jsonl", records)
    return "+conf=demo", f"model.data.data_path={path}", "model.encoder_seq_length=200"


def test_check_lists_every_problem_and_measures_the_rest(data):
    report = json.loads(nemo_mm("data", "check", "--json", *data, status=1).out)
    assert (report["total"], report["usable"]) == (5, 3)
    assert [(p["file"], p["index"], p["line"]) for p in report["problems"]] == [
        ("data.jsonl", 1, 2),
        ("data.jsonl", 4, 5),
    ]
    assert report["repairs"] == {"dropped a trailing question": 1}
    # A cut sample has one token more than the model reads, which is only predicted.
    assert report["cut_share"] == pytest.approx(1 / 3) and report["lengths"]["max"] == 201
    assert sum(bar["count"] for bar in report["lengths"]["histogram"]) == 3
    text = nemo_mm("data", "check", *data, "model.data.skip_bad_records=2").out
    assert "record 1 (line 2): broken.png is not an image" in text and "Ready to train." in text


def test_show_marks_what_is_trained_and_keeps_text_as_text(data):
    output = nemo_mm("data", "show", *data, "--limit=2")
    assert "[bold]x[/bold] \\x1b[2J<|im_end|>⟧" in output.out and "⟦So.<|im_end|>⟧" in output.out
    assert "record 3" not in output.out and "broken.png" in output.err
    lines = [json.loads(line) for line in nemo_mm("data", "show", "--json", *data).out.splitlines()]
    assert [line["index"] for line in lines] == [0, 2, 3]
    assert lines[0]["trained_text"] == [HOSTILE + "<|im_end|>"] and lines[0]["images"] == [
        "<b>.png"
    ]


def test_show_gives_ids_and_labels_only_if_asked(data):
    show = ("data", "show", *data, "--limit=1")
    assert " labels" not in nemo_mm(*show).out and "\n labels  -100*" in nemo_mm(*show, "--ids").out
    line = json.loads(nemo_mm(*show, "--ids", "--json").out)
    pairs = list(zip(line["input_ids"], line["labels"], strict=True))
    assert len(pairs) == line["tokens"] and {label == id for id, label in pairs} == {True, False}


def test_show_says_why_it_has_nothing_to_show(data):
    output = nemo_mm("data", "show", *data, "--start=5", status=1)
    assert "no records in data.jsonl from index 5 on" in output.err
    Path("data.jsonl").write_text("")
    assert "no records in data.jsonl." in nemo_mm("data", "show", *data, status=1).err


def test_the_page_stands_alone_and_keeps_text_as_text(data):
    nemo_mm("data", "show", *data, "--html=page.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.append((name, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path("page.html").read_text())
    assert not {"script", "b", "link", "a"} & {name for name, _ in tags}
    assert [values["src"][:11] for _, values in tags if "src" in values] == ["data:image/"]
    assert "<b>.png" in texts and HOSTILE + "<|im_end|>" in texts


@pytest.mark.slow
def test_after_prepare_a_job_needs_no_network(tmp_path):
    downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    path = write_records("a.json", [record("Why?", "So.")])
    recipe = ["+conf=smol", "~vision_encoder", f"model.data.data_path={path}"]
    nemo_mm("data", "prepare", *recipe)
    training = ["model.global_batch_size=1", "exp_manager.create_checkpoint_callback=false"]
    output = run([*NEMO_MM, "train", *recipe, *training], env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert output.status == 0 and "Finished 1 step" in output.err, output.err


def test_the_tutorials_receipts_are_ready_to_train_on():
    assert "receipts/test.csv: 32 receipts" in nemo_mm("data", "draw", "receipts").out
    files = ",".join(f"receipts/{split}.csv" for split in ("train", "validation", "test"))
    shown = nemo_mm("data", "show", "--json", "+conf=demo", f"model.data.data_path={files}").out
    assert len(shown.splitlines()) == 112
    rows = [
        row
        for path in Path("receipts").glob("*.csv")
        for row in csv.DictReader(path.read_text().splitlines())
    ]
    assert len({row["answer"] for row in rows}) == 112  # so no test receipt is trained on
    assert "is not empty" in nemo_mm("data", "draw", "receipts", status=1).err


@pytest.mark.slow_matrix(every=3)
@pytest.mark.parametrize(
    ("reward", "words"),
    [
        ("own.py:judge", "it takes the argument colour, but the data has no such column"),
        ("own.py:jugde", "names no function"),
        ("exact_match", "the data has no column solution or answer"),
    ],
)
def test_check_refuses_the_rewards_that_training_would(reward, words):
    Path("own.py").write_text("def judge(completions, colour): ...")
    write_records("data.json", [{"question": "Why?", "level": 1}] * 4)
    asked = (
        "+conf=demo_grpo",
        "model.data.data_path=data.json",
        f"model.grpo.reward_funcs=[{reward}]",
    )
    for command in (("data", "check"), ("train",)):
        output = nemo_mm(*command, *asked, status=1)
        assert words in output.out + output.err
