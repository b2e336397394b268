"""The first run of a new user, and what can be done with its result."""

import json
import random
from pathlib import Path

import pytest

from nemo_mm.data.sources import synthetic
from nemo_mm.utils.files import read_metrics
from tests.support.commands import NEMO_MM, nemo_mm, run
from tests.support.samples import write_records

CPU = "trainer.accelerator=cpu"


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    output = run([*NEMO_MM, "train", "+conf=demo", CPU], cwd=folder)
    assert output.status == 0, output.err
    return folder / "nemo_experiments/demo", output


@pytest.mark.slow
def test_it_answers_from_the_picture(demo):
    seen, guessed = (
        json.loads(nemo_mm("evaluate", demo[0], "--json", *more).out)
        for more in ((), ["--shuffle-media"])
    )
    assert seen["records"] == 200 and seen["exact_match"] >= 0.9
    assert 0.2 < guessed["exact_match"] < 0.5  # chance is the mean of 1/5, 1/3 and 1/2
    assert seen["loss"] == pytest.approx(
        read_metrics(demo[0] / "metrics.jsonl")[-1]["val_loss"], rel=1e-3
    )


@pytest.mark.slow
def test_its_output_is_short_and_plain(demo):
    lines = (demo[1].out + demo[1].err).splitlines()
    own = (
        "Indexing",  # progress, if it takes over ten seconds
        "Machine",
        "Layout",
        "Tower",
        "Projector",
        "LLM",
        "Data",
        "Steps",
        "Example",
        " trained",
        "Run",
        "step ",
        "Finished",
        "The best checkpoint",
    )
    assert [line for line in lines if not line.startswith(own)] == []
    assert "\x1b" not in demo[1].err and "tokens/s" in demo[1].err
    assert "Steps      400, each with 16 samples (1.6 epochs in all)" in lines


@pytest.mark.slow
def test_the_runs_folder(demo):
    metrics = read_metrics(demo[0] / "metrics.jsonl")
    steps = [line for line in metrics if "loss" in line]
    assert [line["step"] for line in steps] == list(range(1, 401))
    assert {"loss", "grad_norm", "lr", "samples", "tokens", "step_seconds"} < steps[0].keys()
    assert [line["step"] for line in metrics if "val_loss" in line] == [200, 400]
    assert {"checkpoints", "config.yaml", "loss.png", "tensorboard"} < {
        path.name for path in demo[0].iterdir()
    }


def draw(name, colour, shape):
    synthetic.draw_shape(random.Random(name), colour, shape, 8, 16).save(name)


@pytest.mark.slow
def test_generate(demo):
    draw("new.png", "purple", "triangle")
    assert (
        nemo_mm(
            "generate", demo[0], "--image", "new.png", "--prompt", "What colour is the shape?"
        ).out
        == "purple\n"
    )


@pytest.mark.slow
def test_a_file_of_prompts_is_answered_in_batches(demo):
    prompts = []
    for colour in synthetic.COLOURS:
        draw(f"{colour}.png", colour, "square")
        prompts.append({"image": f"{colour}.png", "question": "What colour is the shape?"})
    prompts.append({"image": "red.png", "text": "<image>\nWhich side is it on?"})
    nemo_mm(
        "generate",
        demo[0],
        "--prompts",
        write_records("q.jsonl", prompts),
        "--batch-size=4",
        "--output=a.jsonl",
    )
    answers = [json.loads(line) for line in Path("a.jsonl").read_text().splitlines()]
    assert [answer.pop("response") for answer in answers] == [*synthetic.COLOURS, "left"]
    assert answers == prompts


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--image=nowhere.png", "--prompt=Why?"], "nowhere.png is not found"),
        (["--image=page.png", "--prompt=Why?"], "page.png is not an image"),
        (["--prompt=<image> Why?"], "1 <image> placeholder, but the record has 0 images"),
        (["--prompt=Why?", "--top-p=2"], "top_p must lie"),
    ],
)
@pytest.mark.slow
def test_mistakes_with_generate(demo, arguments, words):
    Path("page.png").write_text("<html>")
    *before, line = nemo_mm("generate", demo[0], *arguments, status=1).err.splitlines()
    assert words in line and all("Using step 400" in one for one in before)
