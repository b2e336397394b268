"""Reward functions and reward models as a run uses them."""

import json
import shutil
from pathlib import Path

import pytest

from nemo_mm.config import load_config
from nemo_mm.errors import ConfigError, JobError
from nemo_mm.planning.known_models import resolve_for_planning
from nemo_mm.planning.search import Cluster, Planner, typical_sample
from nemo_mm.utils.files import read_metrics
from tests.support.commands import nemo_mm
from tests.support.ranks import CP2, LORA, PP2, TP2, Group, run_alone, settings, train, train_rank
from tests.support.samples import noise_image, write_records

GRPO = (
    "model.objective=grpo",
    "model.grpo.num_generations=4",
    "model.grpo.max_completion_length=6",
    "model.global_batch_size=3",
    "model.data.val_rate=0",
    "model.data.dataloader_type=single",
    "trainer.max_steps=2",
    "trainer.log_every_n_steps=1",
)
RECORDS = [
    {"prompt": [{"role": "user", "content": text}], "images": images}
    for text, images in (
        ("<image>\nWhat is it?", ["0.png"]),
        ("Why?", []),
        ("<image>\nWhat is it?", ["1.png"]),
        ("<image>\n<image>\nWhich?", ["1.png", "0.png"]),
        ("<image>\nWhere?", ["0.png"]),
        ("<image>\nWho?", ["1.png"]),
    )
]


@pytest.fixture(autouse=True)
def _data():
    for seed in (0, 1):
        noise_image(seed, 50, 30 + 20 * seed).save(f"{seed}.png")
    write_records("data.jsonl", [*RECORDS[:4], RECORDS[4] | {"rare": 5}, RECORDS[5]])


@pytest.fixture(scope="module")
def reward_run(tmp_path_factory, pair_data):
    """Its template, its depth and its images' shape are not the policy's."""
    run = tmp_path_factory.mktemp("rewards") / "judge"
    own = ("model.data.conv_template=v1", "model.num_layers=2", "model.data.image_aspect_ratio=pad")
    train(run, pair_data, "model.objective=reward", "model.reward.reward_token=last", *own, *LORA)
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "ranks"),
    [((), 1), ((TP2, PP2, "model.micro_batch_tokens=32"), 4), ((CP2,), 4)],
    ids=["a run", "an export under TP2 x PP2", "CP2 x DP2"],
)
def test_a_reward_model_scores_as_the_command_does(reward_run, layout, ranks):
    judge = reward_run
    if TP2 in layout:
        nemo_mm("export", reward_run, judge := "judge")
    train("run", "data.jsonl", *GRPO, f"model.grpo.reward_funcs=[{judge}]", *layout, ranks=ranks)
    lines = [line for line in read_metrics(Path("run/completions.jsonl")) if line["completion"]]
    asked = [RECORDS[int(line["record"].rpartition("line ")[2].rstrip(")")) - 1] for line in lines]
    questions = [
        {"prompt": one["prompt"][0]["content"], "images": one["images"], "response": text}
        for one, text in zip(asked, (line["completion"] for line in lines), strict=True)
    ]
    scored = nemo_mm("score", reward_run, "--prompts", write_records("asked.jsonl", questions))
    expected = [json.loads(line)["reward"] for line in scored.out.splitlines()]
    assert len(set(expected)) >= 8
    assert [line["rewards"]["judge"] for line in lines] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_resume_names_a_reward_model_with_other_weights(reward_run, pair_data):
    shutil.copytree(reward_run, "judge")
    command = ("train", *settings("run", "data.jsonl", *GRPO, "model.grpo.reward_funcs=[judge]"))
    nemo_mm(*command, "trainer.max_steps=1")
    assert "other weights" not in nemo_mm(*command, "trainer.max_steps=2").err
    shutil.rmtree("judge")
    train("judge", pair_data, "model.objective=reward", "trainer.max_steps=1", "model.seed=5")
    assert (
        "the reward model judge has other weights" in nemo_mm(*command, "trainer.max_steps=3").err
    )


def _bytes_of(run):
    from nemo_mm.inference.trained_model import TrainedModel

    return sum(one.nbytes for chunk in TrainedModel(run)._chunks for one in chunk.parameters())


def test_the_plan_counts_a_reward_model_and_keeps_to_its_layouts(reward_run):
    def planner(rewards):
        own = (f"model.grpo.reward_funcs={rewards}", "model.num_layers=4", "trainer.precision=32")
        config = load_config(["+conf=demo", *GRPO, *own])
        spec = resolve_for_planning(config.model)
        sample = typical_sample(config, spec, None)
        return Planner.without_data(config, spec, Cluster(4, 4, 80), sample)

    # Planning imports no reward function, so its file need not be at hand.
    alone, judged = planner("[absent/mine.py:f]"), planner(f"[length,{reward_run}]")
    (before,), (after,) = (one.as_configured().memory for one in (alone, judged))
    assert after.weights - before.weights == run_alone(_bytes_of, str(reward_run))
    assert (after.gradients, after.optimizer) == (before.gradients, before.optimizer)
    # The reward model has only two layers.
    assert [max(plan.dims.pp for plan in one.fitting()) for one in (alone, judged)] == [4, 2]


def test_only_a_reward_model_is_taken_for_one(mixed_data):
    with pytest.raises(ConfigError, match="is no function and no model"):
        train("run", "data.jsonl", *GRPO, f"model.grpo.reward_funcs=[{mixed_data.parent}]")


@pytest.mark.slow
def test_a_function_that_hangs_stops_all_ranks():
    Path("mine.py").write_text(
        "import os, time\n"
        "def slow(rare, **others):\n"
        "    print(os.environ['RANK'], file=open('callers', 'a'))\n"
        "    time.sleep(100 if rare[0] else 0)\n"
        "    return list(range(len(rare)))\n"
    )
    own = ("model.grpo.reward_funcs=[mine.py:slow]", "model.grpo.reward_timeout_seconds=2", PP2)
    outcomes = Group(4, train_rank, settings("run", "data.jsonl", *GRPO, *own)).outcomes()
    assert all(isinstance(outcome, JobError) for outcome in outcomes)
    (message,) = set(map(str, outcomes))
    assert all(words in message for words in ("function slow", "line 5", "line 4 of", "mine.py"))
    assert set(Path("callers").read_text().split()) == {"0", "1"}


def _train_with_a_closure(overrides):
    import nemo_mm

    scale = 2

    def width(images, rare, trainer_state, log_metric, log_extra):
        log_metric("done", trainer_state.global_step)
        log_extra("rare", rare)
        return [scale * sum(image.width for image in one) for one in images]

    return nemo_mm.train(overrides, reward_funcs=[width, "length"]).metrics


def test_python_hands_functions_over():
    first, second = run_alone(_train_with_a_closure, settings("run", "data.jsonl", *GRPO))
    assert (first["done"], second["done"]) == (0, 1)
    assert first["rewards/width/mean"] == pytest.approx(2 * 100 / 3)
    assert "rewards/length/mean" in first
    notes = [line["notes"] for line in read_metrics(Path("run/completions.jsonl"))]
    assert notes[::4] == [{"rare": "None"}] * 3 + [{"rare": "5"}]
