"""DPO in the one loop: what it computes, and what must not change that."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from nemo_mm.checkpoint.manifest import find_checkpoint
from nemo_mm.errors import UserError
from nemo_mm.utils.files import read_metrics
from tests.support import datasets
from tests.support.commands import nemo_mm
from tests.support.ranks import (
    CP2,
    EXPERTS,
    FROZEN_TOWER,
    INTERLEAVED,
    LORA,
    OVERLAP,
    PP2,
    RECOMPUTE,
    SP,
    SPREAD,
    TP2,
    roll_back,
    settings,
    train,
)
from tests.support.samples import noise_image, record, write_records

DPO = (
    "model.objective=dpo",
    "model.data.valid_size=4",
    "trainer.max_steps=4",
    "model.optim.lr=3e-4",
)
LIVE = "model.dpo.precompute_ref_log_probs=false"
SYNCED = ("model.dpo.sync_ref_model=true", "model.dpo.ref_model_sync_steps=2")
COMPARED = (
    "loss",
    "grad_norm",
    "logps/chosen",
    "logps/rejected",
    "logits/chosen",
    "nll_loss",
    "val_loss",
)


def figures(metrics):
    return [line[name] for line in metrics for name in COMPARED if name in line]


VARIANTS = {
    "plain": (),
    "modified": tuple(
        f"model.dpo.{option}"
        for option in ("rpo_alpha=0.5", "ld_alpha=0.3", "use_weighting=true", "loss_type=ipo")
    ),
    "rpo": ("model.dpo.rpo_alpha=1", FROZEN_TOWER),
    "lora": (*LORA, FROZEN_TOWER),
    "synced": SYNCED,
}
WAYS = {
    "unshared": (1, "model.dpo.shared_prompts=false"),
    "live": (1, LIVE),
    "cached": (1, "model.dpo.precompute_ref_log_probs=true"),
    "tp2": (2, TP2, SP),
    "tp2_live": (2, TP2, LIVE, RECOMPUTE),
    "pp2": (2, PP2),
    "pp2_live": (2, PP2, INTERLEAVED, LIVE),
    "cp2": (2, CP2),
    "cp4_live": (4, "model.context_parallel_size=4", LIVE),
    "tp2_cp2": (4, TP2, CP2),
    "spread_pp2": (2, PP2, SPREAD),
    "spread_pp2_cp2_live": (4, PP2, CP2, SPREAD, LIVE),
    "dp2": (2, *OVERLAP, "model.optim.overlap_param_sync=true"),
}
CASES = [
    *(("plain", way) for way in WAYS if way != "cached" and "spread" not in way),
    ("modified", "cp2"),
    *(("rpo", way) for way in ("spread_pp2", "spread_pp2_cp2_live")),
    *(("modified", way) for way in ("unshared", "tp2", "pp2_live", "dp2")),
    *(("rpo", way) for way in ("tp2_live", "dp2")),
    *(("lora", way) for way in ("cached", "tp2", "pp2")),
    *(("synced", way) for way in ("pp2", "dp2")),
]


@pytest.fixture(scope="module")
def one_process(pair_data, tmp_path_factory):
    runs = {}

    def reference(variant):
        if variant not in runs:
            runs[variant] = train(
                tmp_path_factory.mktemp(variant), pair_data, *DPO, *VARIANTS[variant]
            )
        return runs[variant]

    return reference


@pytest.mark.slow_matrix(every=6)
@pytest.mark.parametrize(("variant", "way"), CASES)
def test_every_way_gives_the_same_result(variant, way, one_process, pair_data):
    ranks, *options = (*WAYS[way], *DPO, *VARIANTS[variant], "model.data.cache_dir=cache")
    assert figures(train("run", pair_data, *options, ranks=ranks)) == pytest.approx(
        figures(one_process(variant)), rel=1e-4
    )


@pytest.mark.parametrize("variant", ["plain", "lora"])
def test_the_first_loss_is_ln_2_and_then_rewards_move(variant, one_process):
    first, *_, last, validation = one_process(variant)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert min(abs(last["rewards/margins"]), abs(validation["eval_rewards/margins"])) > 1e-3


def pair(question="<image>Why?", **fields):
    return record(
        question,
        chosen={"from": "gpt", "value": "So."},
        rejected={"from": "gpt", "value": "No, not so."},
        **fields,
    )


def test_another_picture_changes_all_four_scores():
    scores, data = [], write_records("a.json", [pair(image="0.png")])
    for seed in (0, 1):  # under the same name, so the cached scores must not be used
        noise_image(seed).save("0.png")
        (line,) = train(f"run{seed}", data, "model.objective=dpo", "trainer.max_steps=1")
        policy = np.array([line["logps/chosen"], line["logps/rejected"]])
        scores.append(
            [*policy, *(policy - 10 * np.array([line["rewards/chosen"], line["rewards/rejected"]]))]
        )
    assert np.abs(np.subtract(*scores)).min() > 1e-3


@pytest.mark.slow_matrix(every=3)
@pytest.mark.parametrize(
    "options",
    [
        ("model.dpo.loss_type=bco_pair", PP2),
        (*SYNCED, "model.dpo.loss_type=bco_pair"),
        (*LORA, TP2),
    ],
    ids=["cached_bco", "synced_bco", "lora"],
)
def test_a_resumed_run_keeps_its_reference_and_state(options, pair_data):
    options = (*DPO, *options, "trainer.max_steps=6", "trainer.val_check_interval=3")
    expected = train("whole", pair_data, *options, ranks=2)
    found = train(
        roll_back("whole", 3, "run"), pair_data, *options, "model.data.cache_dir=empty", ranks=2
    )
    assert figures(found) == pytest.approx(figures(expected), rel=1e-5)
    states = [find_checkpoint(run).manifest["objective"]["shift"] for run in ("run", "whole")]
    assert states[0] == pytest.approx(states[1], abs=1e-6) and bool(states[0][1]) == any(
        "bco" in o for o in options
    )


def test_the_cache_holds_just_what_the_run_sees_and_serves_other_runs(pair_data):
    def said(run, *more, status=0):
        options = settings(
            run, pair_data, *DPO, "trainer.max_steps=1", "model.data.cache_dir=cache", *more
        )
        return nemo_mm("train", *options, status=status).err

    assert "0 pairs are in the cache, 12 to score" in said("a")
    assert "12 pairs are in the cache, 8 to score" in said(
        "b", "trainer.max_steps=2", "model.dpo.beta=0.3"
    )
    assert "0 pairs are in the cache, 12 to score" in said("c", "model.dpo.ld_alpha=0.5")
    assert "not the one that this run began with" in said(
        "a", "trainer.max_steps=3", "model.seed=1", status=1
    )
    assert "arxiv.org/abs/2305.18290" in Path("a/README.md").read_text()


def test_scores_in_the_records_and_no_reference_at_all():
    data = write_records("a.json", [pair("Why?", ref_chosen_logps=-3, ref_rejected_logps=-5)])
    for run, option, reference in (("a", "beta=0.1", -3), ("b", "reference_free=true", 0)):
        (line,) = train(
            run, data, "model.objective=dpo", "trainer.max_steps=1", f"model.dpo.{option}"
        )
        assert line["rewards/chosen"] == pytest.approx(0.1 * (line["logps/chosen"] - reference))


def test_another_model_or_a_named_adapter_as_the_reference(pair_data):
    one_step = (*DPO, FROZEN_TOWER, "trainer.max_steps=1")
    train("adapter", pair_data, *one_step, *LORA, "trainer.max_steps=3", "model.optim.lr=1e-2")
    start = ("model.peft.restore_from_path=adapter", *LORA)
    first = train("first", pair_data, *one_step, *start, "model.dpo.ref_adapter_name=default")[0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5)
    for name, options, ranks in (
        ("named", (*LORA, "model.dpo.ref_adapter_name=adapter"), 1),
        ("cached", ("model.dpo.ref_model=adapter",), 1),
        ("live", ("model.dpo.ref_model=adapter", LIVE, PP2), 2),
    ):
        line = train(name, pair_data, *one_step, *options, ranks=ranks)[0]
        assert line["logps/chosen"] - 10 * line["rewards/chosen"] == pytest.approx(
            first["logps/chosen"], rel=1e-5
        )
        assert abs(line["rewards/chosen"]) > 1e-3


@pytest.mark.slow
def test_the_table_of_answers_is_the_same_under_any_layout():
    noise_image(0).save("0.png")
    pair_data = write_records(
        "a.json", [pair("<image>" + "?" * n, image="0.png") for n in range(8)]
    )
    options = (
        *DPO,
        "model.dpo.generate_during_eval=true",
        "model.dpo.max_length=42",
        "trainer.max_steps=2",
        "model.optim.lr=1e-2",
    )
    (
        train("one", pair_data, *options),
        train("four", pair_data, *options, TP2, SP, PP2, INTERLEAVED, ranks=4),
    )
    one, four = (read_metrics(Path(run, "game_log.jsonl")) for run in ("one", "four"))
    assert one == four and list(one[0]) == ["step", "Prompt", "Policy", "Ref Model"]
    assert one[0]["Prompt"].endswith("assistant\n") and any(
        row["Policy"] != row["Ref Model"] for row in one
    )


def test_experts_are_balanced_in_dpo_too(pair_data):
    off, on = (
        train(
            f"run{c}",
            pair_data,
            *DPO,
            *EXPERTS,
            "trainer.max_steps=1",
            f"model.moe_aux_loss_coeff={c}",
        )[0]
        for c in (0, 1)
    )
    assert (
        on["loss"] == off["loss"]
        and on["aux_loss"] > 0.9
        and on["grad_norm"] != pytest.approx(off["grad_norm"], rel=1e-3)
    )


def test_limits_may_part_the_prompts_but_never_cut_a_picture():
    noise_image(0).save("0.png")
    path = write_records("a.json", [pair("q" * 30 + "<image>", image="0.png")])

    def sample(*options):
        return (
            datasets.run_data(path, "model.objective=dpo", *(f"model.dpo.{o}" for o in options))
            .corpus.parts[0]
            .samples(0)[0]
        )

    whole, parted = sample(), sample("max_length=40")
    assert (
        whole.answer_starts[0] > 40 and parted.answer_starts == (0, 40) and len(parted.media) == 2
    )
    for found, expected in zip(parted.sequences(), whole.sequences(), strict=True):
        np.testing.assert_array_equal(parted.tokens[found], whole.tokens[expected][-40:])
    with pytest.raises(UserError, match=r"a media block would be cut by the limits in model.dpo"):
        sample("max_prompt_length=12")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("model.objective=sft",), "objective=sft takes one answer"),
        ((*LORA, *SYNCED), "rules out LoRA"),
        ((*LORA, "model.dpo.ref_model=other"), "needs force_use_ref_model"),
        (("model.dpo.precompute_ref_log_probs=true", *SYNCED), "needs a live copy"),
        (("model.dpo.loss_type=aot", "model.dpo.use_weighting=true"), "cannot go with `aot`"),
    ],
)
def test_what_cannot_work_is_refused(options, words, pair_data):
    assert words in nemo_mm("train", *settings("run", pair_data, *DPO, *options), status=1).err


@pytest.mark.slow
def test_the_demo_prefers_what_the_picture_shows():
    nemo_mm(
        "train",
        "+conf=demo_dpo",
        "trainer.accelerator=cpu",
        "exp_manager.explicit_log_dir=run",
        "model.data.num_workers=0",
    )
    assert (
        json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])[
            "eval_rewards/accuracies"
        ]
        >= 0.9
    )
