"""A run that overfits: when it stops, which step is used, and how it compares with its base."""

import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nemo_mm.utils.files import read_metrics
from tests.support import parity, plain_models, samples
from tests.support.commands import nemo_mm
from tests.support.ranks import FROZEN_TOWER, LORA, PP2, TP2, curve, roll_back, settings, train

STOP = "exp_manager.early_stopping_callback_params"
KEEP = "exp_manager.checkpoint_callback_params"
MARKUP = "<script>alert(1)</script> & </pre><b>"
OWN = """
def length(answer, expected, question, images, level):
    assert question.endswith("?") and images[0].size and expected
    return len(answer) + level

def as_reward(completions, solution, **others):
    return [float(len(one[0]["content"]) - len(right)) for one, right in zip(completions, solution)]

def broken(answer, expected):
    return 1 / 0
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("overfit")
    for number in range(8):
        samples.noise_image(number).save(folder / f"{number}.png")
    for name, answers in (
        ("train", ["the red square"] * 8),
        ("held", ["the red square", "the blue ring", MARKUP, "the red ring", "red"]),
    ):
        records = [
            {"image": f"{at}.png", "question": "Which?", "answer": answer, "level": at}
            for at, answer in enumerate(answers)
        ]
        samples.write_records(folder / f"{name}.jsonl", records)
    (folder / "own.py").write_text(OWN)
    return folder


def options(files, *more):
    return (
        *("trainer.max_steps=60", "trainer.val_check_interval=3", "model.optim.lr=1e-2"),
        *(f"model.data.val_dataset={files / 'held.jsonl'}", "model.data.ignore_fields=[level]"),
        *(f"model.evaluation.metrics=[rouge_l,{files / 'own.py'}:length]", FROZEN_TOWER),
        *("model.evaluation.max_new_tokens=8", f"{STOP}.patience=2", *more),
    )


def validations(run):
    return {
        one["step"]: one for one in read_metrics(Path(run, "metrics.jsonl")) if "val_loss" in one
    }


@pytest.fixture(scope="module")
def overfit(files):
    run = files / "run"
    said = nemo_mm("train", *settings(run, files / "train.jsonl", *options(files))).err
    logged = validations(run)
    return run, min(logged, key=lambda step: logged[step]["val_loss"]), max(logged), said


def test_the_run_ends_when_its_patience_does_and_names_the_best(overfit, files):
    run, best, last, said = overfit
    assert last == best + 2 * 3 < 60
    assert (
        f"Finished early after step {last}, as val_loss has not improved in 2 validations" in said
    )
    assert f"The best is step {best} (val_loss" in said.splitlines()[-1] and "rouge_l" in said
    status = json.loads((run / "status.json").read_text())
    assert (status["state"], status["reason"]) == ("finished", "early stopping")
    again = nemo_mm("train", *settings(run, files / "train.jsonl", *options(files))).err
    assert "patience to go on" in again and max(validations(run)) == last


@pytest.mark.slow
def test_a_resume_under_another_layout_keeps_the_count_and_the_scores(overfit, files):
    run, best, last, _ = overfit
    roll_back(run, best + 3, "resumed")
    train("resumed", files / "train.jsonl", *options(files, TP2, PP2), ranks=4)
    assert max(validations("resumed")) == last
    assert validations("resumed")[last] == pytest.approx(validations(run)[last], rel=1e-4)
    train("resumed", files / "train.jsonl", *options(files, f"{STOP}.patience=3"), ranks=2)
    assert max(validations("resumed")) == last + 3


@pytest.mark.slow
def test_answering_between_steps_changes_nothing_that_is_trained(files):
    more = ("trainer.max_steps=6", "model.hidden_dropout=0.2")
    answered, plain = (
        curve(train(name, files / "train.jsonl", *options(files, *more, *own)))
        for name, own in (("answered", ()), ("plain", ("model.evaluation.metrics=[]",)))
    )
    assert answered == plain


def test_evaluate_gives_what_training_logged_for_the_chosen_step(overfit):
    run, best, last, _ = overfit
    for step, choice in ((last, ()), (best, ("--checkpoint=best",))):
        output, logged = nemo_mm("evaluate", run, "--json", *choice), validations(run)[step]
        summary = json.loads(output.out)
        assert summary["step"] == step and f"Using step {step} (val_loss" in output.err
        assert summary["loss"] == pytest.approx(logged["val_loss"], rel=1e-4)
        for name in ("rouge_l", "length"):
            assert summary[name] == pytest.approx(logged[f"eval_{name}"])
        assert ("pass --checkpoint best" in output.err) == (step == last)
    # By then it answers "the red square" to everything.
    assert validations(run)[last]["eval_rouge_l"] == pytest.approx(
        (1 + 1 / 3 + 0 + 2 / 3 + 1 / 2) / 5
    )


@pytest.mark.slow
def test_export_and_generate_take_the_same_choices(overfit):
    run, best, *_ = overfit
    nemo_mm("export", run, "best", "--checkpoint=best")
    nemo_mm("export", run / f"checkpoints/step_{best:08d}", "named")
    assert f"The best is step {best}" in nemo_mm("export", run, "last").err
    best_weights, named, newest = (
        load_file(f"{name}/model.safetensors") for name in ("best", "named", "last")
    )
    assert all(torch.equal(best_weights[key], named[key]) for key in named)
    assert not all(torch.equal(newest[key], named[key]) for key in named)
    ask = ("generate", run, "--prompt=Why?", "--max-new-tokens=1")
    assert "Using step 3 " in nemo_mm(*ask, "--checkpoint=3").err
    assert "one of the steps 3, 6" in nemo_mm(*ask, "--checkpoint=4", status=1).err
    assert "no run's folder" in nemo_mm("export", "best", "x", "--checkpoint=best", status=1).err
    scores = {step: line["eval_length"] for step, line in validations(run).items()}
    longest = max(scores, key=lambda step: (scores[step], step))
    output = nemo_mm(*ask, "--checkpoint=best", f"{KEEP}.monitor=eval_length")
    assert f"Using step {longest} (eval_length" in output.err
    shutil.copytree(run, "pruned", ignore=shutil.ignore_patterns(f"step_{best:08d}"))
    assert f"a better one, step {best} " in nemo_mm("export", "pruned", "y").err
    assert "knows the model" in nemo_mm("evaluate", "best", "--base", status=1).err


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.mark.slow
def test_the_base_is_the_model_that_the_run_started_from(overfit, files):
    shutil.copytree(overfit[0] / "checkpoints/step_00000003", "start")
    tuned = ("model.restore_from_path=start", *LORA, "trainer.max_steps=6", "model.optim.lr=3e-2")
    train("run", files / "train.jsonl", *tuned, FROZEN_TOWER)
    asked = (f"--data={files / 'held.jsonl'}", "--metric=rouge_l", "--max-new-tokens=8")
    table = nemo_mm("evaluate", "run", *asked, "--base", "--output=a.jsonl", "--html=a.html").out
    assert table.split()[:6] == ["5", "records", "base", "step", "6", "change"]
    nemo_mm("evaluate", "start", *asked, "--output=start.jsonl")
    nemo_mm("evaluate", "run", *asked, "--output=run.jsonl")
    both, base, own = (read_metrics(Path(f"{name}.jsonl")) for name in ("a", "start", "run"))
    for line, before, after in zip(both, base, own, strict=True):
        assert (line["base"]["answer"], line["answer"]) == (before["answer"], after["answer"])
        assert line["base"]["loss"] == pytest.approx(before["loss"], rel=1e-5) != line["loss"]
        assert line["loss"] == pytest.approx(after["loss"], rel=1e-5)
    page = Page(Path("a.html").read_text())
    assert page.tags.count("img") == 5 and not {"script", "b"} & set(page.tags)
    assert MARKUP in page.texts and base[0]["answer"] in page.texts
    shown = [int(text.rpartition(" ")[2]) for text in page.texts if ", record " in text]
    scores = [both[index]["scores"]["rouge_l"] for index in shown]
    assert scores == sorted(scores) and scores[0] < scores[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more"), [("qwen3_vl", ("model.peft.quantization_bit=8",)), ("mistral3", ())]
)
def test_the_base_of_a_published_model_on_either_route(name, more):
    plain_models.save(name)
    count = len(Path("data.jsonl").read_text().splitlines())
    tuned = (*LORA, FROZEN_TOWER, "trainer.max_steps=1", "model.optim.lr=0.02", *more)
    nemo_mm("train", *parity.overrides(name, count, *tuned))
    asked = ("--data=data.jsonl", "--json", "--max-new-tokens=2")
    both = json.loads(nemo_mm("evaluate", "run", "--base", *asked).out)
    # The first step's loss is that of the model before any update, on the same records.
    first = read_metrics(Path("run/metrics.jsonl"))[0]
    assert both["records"] == count
    assert both["base"]["loss"] == pytest.approx(first["loss"], rel=1e-4) != both["loss"]


@pytest.mark.slow
def test_lists_of_answers_captions_and_users_functions(overfit, files):
    image = str(files / "0.png")
    records = [
        {"image": image, "question": "Which?", "answers": ["red square"] * 2 + ["no"] * 8},
        {"image": image, "caption": "the red square"},
    ]
    samples.write_records("test.jsonl", records)
    metrics = f"--metric=vqa_accuracy,{files / 'own.py'}:as_reward"
    said = nemo_mm("evaluate", overfit[0], "--data=test.jsonl", metrics, "--output=a.jsonl").err
    listed, caption = read_metrics(Path("a.jsonl"))
    assert listed["answer"] == "the red square" and "is not read" not in said
    assert listed["scores"]["vqa_accuracy"] == pytest.approx(0.6) and not listed["trained_tokens"]
    assert caption["scores"]["as_reward"] == len(caption["answer"]) - len("the red square")
    assert caption["expected"] == "the red square" and caption["trained_tokens"]
    samples.write_records("asked.jsonl", [{"image": "0.png", "question": "Which?"}])
    asked = ("--data=asked.jsonl", f"--media-folder={files}")
    assert "it has no answer; add" in nemo_mm("evaluate", overfit[0], *asked, status=1).err
    error = nemo_mm("evaluate", overfit[0], f"--metric={files / 'own.py'}:broken", status=1).err
    assert "held.jsonl, record 0: it raised ZeroDivisionError" in error and "own.py" in error


@pytest.mark.slow_matrix(every=6)
@pytest.mark.parametrize(
    ("more", "words"),
    [
        ((f"{KEEP}.monitor=eval_anls",), "Set model.evaluation.metrics=[anls]"),
        (("model.evaluation.metrics=[rouge]",), "Did you mean rouge_l?"),
        (("model.evaluation.metrics=[json_match]",), "record 0: its answer 'the red square' holds"),
        (("model.data.val_dataset=null",), "model.evaluation.metrics needs validation data"),
        (("model.data.val_dataset=null", "model.evaluation.metrics=[]"), "has no validation data"),
        ((f"{STOP}.monitor=eval_lenght",), "Did you mean eval_length?"),
    ],
)
def test_a_metric_that_cannot_be_had_is_refused(files, more, words):
    arguments = settings("run", files / "train.jsonl", *options(files, *more))
    assert words in nemo_mm("train", *arguments, status=1).err
    is_saved = Path("run/checkpoints/step_00000003").exists()
    assert is_saved == bool(read_metrics(Path("run/metrics.jsonl"))) == ("lenght" in more[0])
