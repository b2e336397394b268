"""KTO, ORPO, SimPO and MPO in the one loop: what they compute, and what must not change that."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from nemo_mm.checkpoint.manifest import find_checkpoint
from nemo_mm.data.sample import IGNORE_INDEX
from nemo_mm.objectives import dpo_loss, orpo_loss, simpo_loss
from nemo_mm.utils.files import read_metrics
from tests.support import models, parity, tiny_families
from tests.support.commands import nemo_mm
from tests.support.ranks import (
    CP2,
    FROZEN_TOWER,
    INTERLEAVED,
    LORA,
    OVERLAP,
    PP2,
    SP,
    SPREAD,
    TP2,
    roll_back,
    run_ranks,
    settings,
    train,
    train_rank,
)
from tests.support.samples import noise_image, write_records

COMMON = (
    *("model.data.valid_size=4", "trainer.max_steps=4", "trainer.val_check_interval=2"),
    *("model.optim.lr=3e-4", FROZEN_TOWER),
)
OBJECTIVES = {
    # With only desirable answers to learn from, KTO's baseline rises above 0.
    "kto": ("model.objective=kto", "model.kto.undesirable_weight=0.1"),
    "orpo": ("model.objective=orpo",),
    "simpo": ("model.objective=simpo", "model.simpo.cpo_alpha=0.5"),
    "mpo": (
        *("model.objective=dpo", "model.dpo.loss_type=[sigmoid,hinge,sft]"),
        "model.dpo.loss_weights=[0.8,0.2,0.5]",
    ),
    "kto_lora": ("model.objective=kto", "model.kto.undesirable_weight=0.1", *LORA),
}
LIVE = "model.kto.precompute_ref_log_probs=false"
WAYS = {
    "tp2_pp2": (4, TP2, SP, PP2),
    "dp2_cp2": (4, CP2, *OVERLAP, "model.optim.overlap_param_sync=true"),
    "live_unshared": (1, LIVE, "model.kto.shared_prompts=false"),
    "spread_live": (2, PP2, INTERLEAVED, SPREAD, LIVE),
    "feature_cache": (1, "model.data.feature_cache_gib=1"),
}
CASES = [
    *(("kto", way) for way in WAYS),
    *((name, "tp2_pp2") for name in ("orpo", "simpo", "mpo", "kto_lora")),
]
COMPARED = ("loss", "grad_norm", "logps/chosen", "kl", "nll_loss", "val_loss", "eval_kl")


def assert_same(found, expected):
    figures = (
        [line[n] for line in run for n in COMPARED if n in line] for run in (found, expected)
    )
    assert next(figures) == pytest.approx(next(figures), rel=1e-4, abs=2e-5)


@pytest.fixture(scope="module")
def one_process(pair_data, tmp_path_factory):
    folders = {}

    def folder_of(name):
        if name not in folders:
            train(folder := tmp_path_factory.mktemp(name), pair_data, *COMMON, *OBJECTIVES[name])
            folders[name] = folder
        return folders[name]

    return folder_of


@pytest.mark.slow
@pytest.mark.parametrize(("name", "way"), CASES)
def test_every_way_gives_the_same_result(name, way, one_process, pair_data):
    ranks, *options = (*WAYS[way], *COMMON, *OBJECTIVES[name], "model.data.cache_dir=cache")
    expected = read_metrics(one_process(name) / "metrics.jsonl")
    assert_same(train("run", pair_data, *options, ranks=ranks), expected)
    assert "kto" not in name or expected[-1]["eval_kl"] > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kto", "simpo"])
def test_a_resumed_run_goes_on_as_it_would_have(name, one_process, pair_data):
    whole = one_process(name)
    options = (*COMMON, *OBJECTIVES[name], "model.data.cache_dir=empty")
    found = train(roll_back(whole, 2, "run"), pair_data, *options)
    assert_same(found, read_metrics(whole / "metrics.jsonl"))
    assert "arxiv.org/abs/240" in (whole / "README.md").read_text()


def _write_pairs(name, numbers):
    for number in numbers:
        noise_image(number).save(f"{number}.png")
    pair = {"question": "<image>Why?", "chosen": "So it is.", "rejected": "No"}
    return write_records(name, [pair | {"image": f"{number}.png"} for number in numbers])


def _pictures_encoded(overrides):
    counts = []

    def count(module, _, output):
        if type(module).__name__.endswith("VisionEmbeddings"):
            counts.append(len(output))

    torch.nn.modules.module.register_module_forward_hook(count)
    train_rank(overrides)
    return sum(counts)


def test_a_frozen_tower_sees_a_picture_once_in_the_three_passes_of_kto():
    options = (*OBJECTIVES["kto"], LIVE, FROZEN_TOWER, "trainer.max_steps=2")
    options += ("model.micro_batch_tokens=1024",)
    overrides = settings("run", _write_pairs("a.jsonl", range(4)), *options)
    assert run_ranks(1, _pictures_encoded, overrides) == [2 * 4]


@pytest.mark.slow
def test_kto_streams_past_a_broken_picture_and_resumes_on_other_ranks():
    for shard in range(3):
        _write_pairs(f"shard{shard}.jsonl", range(4 * shard, 4 * shard + 4))
    Path("5.png").write_bytes(Path("5.png").read_bytes()[:200])
    options = (
        *(*COMMON, *OBJECTIVES["kto"], "model.data.skip_bad_records=1"),
        *("model.data.streaming=true", "model.data.streaming_window=2"),
    )
    whole = train("whole", "shard*.jsonl", *options)
    assert_same(train(roll_back("whole", 2, "run"), "shard*.jsonl", *options, ranks=2), whole)
    progress = find_checkpoint("run").manifest["progress"]
    assert progress["bookmark"] and progress["broken_records"] and whole[-2]["kl"] > 0.01


@pytest.mark.slow
def test_a_kto_run_of_one_record_has_no_baseline_and_is_evaluated_on_desirable_answers():
    data = _write_pairs("a.jsonl", [0])
    lines = train("run", data, *OBJECTIVES["kto"], "trainer.max_steps=3")
    assert [line["kl"] for line in lines] == [0, 0, 0] and lines[-1]["rewards/chosen"] > 0.1
    asked = {"question": "Why?", "answer": "Yes."}
    write_records("b.jsonl", [asked, asked | {"label": 1}, asked | {"label": 0}])
    output = nemo_mm("evaluate", "run", "--data=b.jsonl", "--max-new-tokens=1", "--json")
    assert json.loads(output.out)["records"] == 2


def _losses_by_transformers(folder, chats, overrides):
    """Return each objective's first loss, from the log-probabilities that transformers gives."""
    model, processor = parity.load_theirs(folder)
    with models.built(overrides) as (job, *_):
        samples = [job.data.corpus.parts[0].samples(at)[0] for at in range(len(chats))]
    answers = []
    for sample, sides in zip(samples, chats, strict=True):
        for indices, chat in zip(sample.sequences(), sides, strict=True):
            labels = torch.tensor(sample.labels[indices][1:])
            logits = model(**parity.their_inputs(processor, chat)).logits[0, : len(labels)]
            is_trained = labels != IGNORE_INDEX
            answers.append(logits[is_trained].log_softmax(1).gather(1, labels[is_trained, None]))
    sums, means = (
        torch.stack(list(map(f, answers))).view(-1, 2).T for f in (torch.sum, torch.mean)
    )
    nll, mpo = -torch.cat(answers[::2]).mean(), {"loss_type": ["sigmoid", "hinge", "sft"]}
    losses = {
        "orpo": orpo_loss(*means, nll=nll),
        "simpo": simpo_loss(*means, nll=nll, cpo_alpha=0.5),
        "mpo": dpo_loss(*sums, *sums, nll=nll, loss_weights=[0.8, 0.2, 0.5], **mpo),
    }
    expected = {}
    for name, (pairs, *_) in losses.items():
        weights = list(model.parameters())
        gradients = torch.autograd.grad(pairs.mean(), weights, retain_graph=True, allow_unused=True)
        norm = np.linalg.norm([one.norm().item() for one in gradients if one is not None])
        expected[name] = {"loss": pairs.mean().item(), "grad_norm": norm}
    return expected | {"kto": {"logps/chosen": sums[0].mean().item(), "loss": 0.55 / 2}}


@pytest.mark.slow
def test_the_first_step_on_images_and_video_is_that_of_transformers():
    folder, asked = tiny_families.save("qwen3_vl"), parity.write_data(has_video=True)[2:]
    wrong = [{"role": "assistant", "content": [{"type": "text", "text": "It is not so at all."}]}]
    write_records(
        "data.jsonl", [{"prompt": c[:-1], "chosen": c[-1:], "rejected": wrong} for c in asked]
    )
    chats = [(chat, chat[:-1] + wrong) for chat in asked]
    as_pairs = parity.overrides(folder, len(chats), *OBJECTIVES["orpo"])
    (expected,) = run_ranks(1, _losses_by_transformers, folder, chats, as_pairs)
    for name, values in expected.items():
        own = (*OBJECTIVES[name], "trainer.max_steps=1", f"exp_manager.explicit_log_dir={name}")
        run_ranks(1, train_rank, parity.overrides(folder, len(chats) * (1 + (name == "kto")), *own))
        line = read_metrics(Path(name, "metrics.jsonl"))[0]
        assert {key: line[key] for key in values} == pytest.approx(values, rel=1e-4), name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kto", "orpo", "simpo", "mpo"])
def test_the_demo_prefers_what_the_picture_shows(name):
    options = ("exp_manager.explicit_log_dir=run", "model.data.num_workers=0")
    options += ("trainer.max_steps=60", "trainer.limit_val_batches=3")
    nemo_mm("train", f"+conf=demo_{name}", "trainer.accelerator=cpu", *options)
    last = read_metrics(Path("run/metrics.jsonl"))[-1]
    assert (
        last["eval_rewards/margins"] > 1 if name == "kto" else last["eval_rewards/accuracies"] > 0.9
    )
