"""Reward models on answers and on videos."""

import json
from pathlib import Path

import pytest
import torch

from tests.support import datasets, models
from tests.support.commands import nemo_mm
from tests.support.ranks import LORA, PP2, SP, TIED, TP2, curve, train
from tests.support.samples import noise_image, record, write_records, write_video

REWARD = "model.objective=reward"
SPECIAL = tuple(
    f"model.reward.{option}"
    for option in (
        "eval_dim=[TA,VQ]",
        "output_dim=3",
        "use_special_tokens=true",
        "prompt_template_type=detailed_special",
    )
)


def score(*arguments):
    return [json.loads(line) for line in nemo_mm("score", *arguments).out.splitlines()]


@pytest.fixture
def table():
    for number in range(3):
        write_video(
            f"{number}.mp4", [noise_image(number + 3 * frame, 32, 32) for frame in range(5)]
        )
    Path("a.csv").write_text(
        "path_A;path_B;prompt;VQ;TA;MOS_A_VQ;MOS_B_VQ;fps_A\n"
        "0.mp4;1.mp4;a kite;A;B;4,5;2;8\n1.mp4;2.mp4;fog;same;same;;;8\n2.mp4;0.mp4;a red "
        "heron;B;?;1;3;8\n"
    )
    return "a.csv"


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_the_head_reads_what_transformers_computes(pooling):
    decoder, tokenizer = models.save_decoder("llm"), models.built_in()
    answers = [{"from": "gpt", "value": text} for text in ("So.", "No, not at all.")]
    data = write_records("a.json", [record("Why?", chosen=answers[0], rejected=answers[1])])
    options = (
        f"model.reward.reward_token={pooling}",
        "model.reward.loss_type=bt",
        "trainer.max_steps=1",
        "model.optim.lr=1e-12",
    )
    (line,) = train("run", data, *models.pretrained("llm"), REWARD, *options)
    head, rewards = models.saved_tensors("run")["head.weight"], []
    for answer in answers:
        text = (
            f"<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n{answer['value']}<|im_end|>"
        )
        outputs = (
            decoder.model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] @ head[0]
        )
        rewards.append(outputs[-1] if pooling == "last" else outputs.mean())
    assert line["loss"] == pytest.approx(
        -torch.nn.functional.logsigmoid(rewards[0] - rewards[1]).item(), rel=1e-5
    )
    assert score("run", "--prompt=Why?", "--response=So.")[0]["reward"] == pytest.approx(
        rewards[0].item(), abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["answers", "videos"])
def test_layouts_agree(kind, pair_data, table):
    data, *options = (
        (pair_data, TIED)
        if kind == "answers"
        else (table, *SPECIAL, *LORA, "model.global_batch_size=3")
    )
    options += [REWARD, "trainer.max_steps=3"]
    expected = curve(train("one", data, *options))
    for name, layout in (("tp2", (TP2,)), ("sp_pp2", (TP2, SP, PP2)), ("dp2", ())):
        assert curve(
            train(name, data, *options, *layout, ranks=max(2, len(layout) // 3 * 4))
        ) == pytest.approx(expected, rel=1e-4)


def test_the_tokens_before_the_prompt_do_not_depend_on_it_and_survive_export(table):
    train("run", table, REWARD, *SPECIAL, *LORA, "trainer.max_steps=2")
    assert models.saved_tensors("run")["embedding.row_changes"].abs().sum(1).min() > 0
    nemo_mm("export", "run", "out")
    path = write_records(
        "q.jsonl", [{"video": "0.mp4", "prompt": prompt} for prompt in ("a kite", "fog")]
    )
    (first, second), (exported, _) = (
        score("run", "--prompts", path),
        score("out", "--prompts", path),
    )
    assert (
        first["VQ"] == pytest.approx(second["VQ"], abs=1e-5)
        and abs(first["TA"] - second["TA"]) > 1e-3
    )
    assert (
        first["reward"]
        == pytest.approx(first["VQ"] + first["TA"])
        == pytest.approx(exported["reward"], abs=1e-4)
    )
    assert (
        "<|VQ_reward|> once, not 2 times"
        in nemo_mm("score", "run", "--video=0.mp4", "--prompt=<|VQ_reward|>", status=1).err
    )
    assert "Use `nemo-mm score`" in nemo_mm("generate", "run", "--prompt=Why?", status=1).err


def test_the_table_is_read_with_its_ties_and_scores(table):
    lines = datasets.show(table, REWARD, *SPECIAL)
    assert [line["ratings"] for line in lines] == [
        [[-1, 1], [0, 4.5], [0, 2]],
        [[0, 0], [0, 0], [0, 0]],
        [[22, -1], [0, 1], [0, 3]],
    ]
    assert lines[0]["videos"] == ["0.mp4", "1.mp4"] and "prompt: a kite" in lines[0]["text"]
    report = datasets.check(table, REWARD, *SPECIAL, "model.reward.use_tied_data=false")
    assert report["usable"] == 2 and not report["problems"]
    assert report["repairs"] == {"dropped a tie": 1, "ignored a label that is not A, B or same": 1}
    assert "needs model.objective=reward" in datasets.check(table)["problems"][0]["message"]


@pytest.mark.slow
def test_the_demo_tells_clips_apart():
    nemo_mm(
        "train",
        "+conf=demo_reward",
        "trainer.accelerator=cpu",
        "exp_manager.explicit_log_dir=run",
        "model.data.num_workers=0",
    )
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert min(last["eval_accuracy_VQ"], last["eval_accuracy_MQ"]) >= 0.9
