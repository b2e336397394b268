"""The losses, their gradients and the rules for rows, against reference values."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_mm.config.preference_schema import DpoConfig, RewardConfig
from nemo_mm.data import pairs
from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.formats import rated_videos
from nemo_mm.data.formats.questions import extract_prompt
from nemo_mm.data.media.video import FrameSampling
from nemo_mm.data.sample import IGNORE_INDEX, Sample
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.head_output import HeadOutput
from nemo_mm.errors import ConfigError
from nemo_mm.objectives import dpo, dpo_loss, reward, reward_loss
from tests.support.samples import golden

LOSSES, SEQUENCES, REWARDS = (
    golden(f"preference/{name}.json") for name in ("dpo_losses", "dpo_sequence", "reward_losses")
)


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def close(found, expected, case=None):
    tolerance = {name: (case or {}).get(name, 1e-9) for name in ("rtol", "atol")}
    np.testing.assert_allclose(torch.as_tensor(found).detach(), expected, **tolerance)


def check_losses(values, options, expected, case, **more):
    inputs = [
        leaf(values[f"{side}_logps"])
        for side in ("chosen", "rejected", "ref_chosen", "ref_rejected")
    ]
    results = dpo_loss(*inputs, **options, **more)
    results[0].mean().backward()
    names = (
        "losses",
        "chosen_rewards",
        "rejected_rewards",
        "grad_chosen_logps",
        "grad_rejected_logps",
    )
    for found, key in zip([*results, inputs[0].grad, inputs[1].grad], names, strict=True):
        close(found, expected[key], case)
    assert inputs[2].grad is None and not results[1].requires_grad


@pytest.mark.parametrize("case", LOSSES["cases"], ids=lambda case: case["id"])
def test_dpo_losses(case):
    check_losses(LOSSES["inputs"][case["input"]], case["options"], case["expected"], case)


@pytest.mark.parametrize("case", LOSSES["bco_sequences"], ids=lambda case: case["id"])
def test_bco_keeps_a_running_shift(case):
    state = torch.zeros(2, dtype=torch.float64)
    for step in case["steps"]:
        state = dpo.updated_shift(
            state,
            torch.tensor(
                step["expected"]["chosen_rewards"] + step["expected"]["rejected_rewards"],
                dtype=torch.float64,
            ).mean(),
        )
        close(state[0], step["expected"]["delta"], case)
        check_losses(step["input"], case["options"], step["expected"], case, shift=state[0])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"loss_type": "kto_pair"}, "loss_type must be sigmoid or"),
        ({"f_divergence_type": "js"}, "f_divergence_type must be"),
        (
            {"loss_type": "aot", "f_divergence_type": "js_divergence"},
            "has no use for f_divergence_type",
        ),
        ({"label_smoothing": 0.5}, "below 0.5"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, words):
    with pytest.raises(ConfigError, match=words):
        dpo_loss(*torch.zeros(4, 1), **options)


def flat(name, logits):
    """As the head gives them: the scored tokens of chosen 0, rejected 0, chosen 1 and so on."""
    batch = SEQUENCES["batches"][name]
    order = torch.arange(len(logits)).view(2, -1).T.flatten()
    mask, ids = (torch.tensor(batch[key])[order, 1:] for key in ("completion_mask", "input_ids"))
    rows = logits[order, :-1][mask == 1].log_softmax(1)
    computed = {
        "log_probs": rows.gather(1, ids[mask == 1][:, None])[:, 0],
        "log_sum_squared_probs": (2 * rows).logsumexp(1),
    }
    return HeadOutput(mask.nonzero()[:, 0], len(order), computed)


@pytest.mark.parametrize("case", SEQUENCES["sequence_values"], ids=lambda case: case["batch"])
def test_sums_over_answers(case):
    batch = SEQUENCES["batches"][case["batch"]]
    log_probs, reference = (
        flat(case["batch"], leaf(batch[name])) for name in ("logits", "ref_logits")
    )

    def sums(output, **options):
        return dpo.Dpo(DpoConfig(**options)).sequence_log_probs(output).view(-1, 2).T.flatten()

    close(sums(log_probs), case["logps"])
    close(sums(reference), case["ref_logps"])
    close(sums(log_probs, loss_type="ipo"), case["ipo_logps"])
    close(dpo.Dpo(DpoConfig(use_weighting=True)).pair_weights(log_probs), case["wpo_weights"])
    for entry in case["ld"]:
        close(sums(log_probs, ld_alpha=entry["ld_alpha"]), entry["logps"])
        close(sums(reference, ld_alpha=entry["ld_alpha"]), entry["ref_logps"])


@pytest.mark.parametrize("case", SEQUENCES["objectives"])
def test_whole_objectives(case):
    batch, options = SEQUENCES["batches"][case["batch"]], DpoConfig(**case["options"])
    logits = leaf(batch["logits"])
    objective, output = dpo.Dpo(options), flat(case["batch"], logits)
    policy, reference = (
        objective.sequence_log_probs(one).view(-1, 2)
        for one in (output, flat(case["batch"], leaf(batch["ref_logits"])))
    )
    weights, tokens = objective.pair_weights(output), output.num_targets[::2].sum()
    nll = -output.sum_per_sequence(output.log_probs)[::2].sum() / tokens
    losses = dpo.pair_losses(policy, reference, options, None)
    loss = (weights * (losses + objective.nll_weight * nll)).mean()
    loss.backward()
    close(loss, case["loss"], case)
    close(logits.grad, case["grad_logits"], case)


@pytest.mark.parametrize("case", SEQUENCES["prompt_extraction"])
def test_prompt_extraction(case):
    row = case["row"]
    if type(row.get("prompt")) is not type(row["chosen"]):
        row = dict(
            zip(
                ("prompt", "chosen", "rejected"),
                extract_prompt(row["chosen"], row["rejected"]),
                strict=True,
            )
        )
    assert row == case["expected"]


@pytest.mark.parametrize("case", SEQUENCES["truncation"])
def test_truncation(case):
    for side in ("chosen", "rejected"):
        whole = np.array(case["prompt_ids"]), np.array([*case[f"{side}_ids"], case["eos_id"]])
        prompt, answer = pairs.truncate_side(*whole, DpoConfig(**case["options"]))
        assert [*prompt, *answer] == case["expected"][f"{side}_input_ids"]
        assert [0] * len(prompt) + [1] * len(answer) == case["expected"][f"{side}_completion_mask"]


@pytest.mark.parametrize("case", REWARDS["cases"], ids=lambda case: case["id"])
def test_reward_losses(case):
    inputs = [
        leaf(REWARDS["inputs"][case["input"]][name])
        for name in ("rewards_A", "rewards_B", "chosen_label", "A_scores", "B_scores")
    ]
    loss = reward_loss(*inputs, loss_type=case["loss_type"]).mean()
    loss.backward()
    for found, name in zip(
        (loss, inputs[0].grad, inputs[1].grad),
        ("loss", "grad_rewards_A", "grad_rewards_B"),
        strict=True,
    ):
        close(found, case["expected"][name], REWARDS)


@pytest.mark.parametrize("case", REWARDS["pooling"])
def test_pooling(case):
    is_special = case["reward_token"] == "special"
    options = RewardConfig(
        reward_token=case["reward_token"],
        output_dim=case["output_dim"],
        eval_dim=["VQ", "MQ", "TA"][: 3 if is_special else case["output_dim"]],
        prompt_template_type="detailed_special" if is_special else "none",
    )
    for ids, mask, outputs, expected in zip(
        *(case[key] for key in ("input_ids", "attention_mask", "head_outputs", "expected")),
        strict=True,
    ):
        tokens = np.array(ids[: sum(mask)])
        labels = pairs.mark_scored_tokens(
            Sample(tokens, tokens), options.reward_token, case["special_token_ids"]
        ).labels[1:]
        rows = np.flatnonzero(labels != IGNORE_INDEX)
        output = HeadOutput(torch.zeros(len(rows), dtype=int), 1, {"scores": leaf(outputs)[rows]})
        batch = DeviceBatch(replace(collate([]), targets=labels[rows]), torch.device("cpu"))
        close(
            torch.cat(list(reward.Reward(options).named_scores(output, batch).values())), expected
        )


@pytest.mark.parametrize("case", REWARDS["csv_rows"])
def test_rows_of_the_table(case):
    found = rated_videos.ratings(
        {name.lower(): value for name, value in case["row"].items()}, case["eval_dim"]
    )
    assert found == [case["expected"][name] for name in ("chosen_label", "A_scores", "B_scores")]


@pytest.mark.parametrize(
    "case",
    [
        *REWARDS["accuracy"],
        {
            "labels": [1, -1, 22],
            "reward_diff": [1, -2, 3],
            "accuracy_with_ties": 1,
            "accuracy_without_ties": 1,
        },
        {
            "labels": [0, 1],
            "reward_diff": [1, 1],
            "accuracy_with_ties": 0.5,
            "accuracy_without_ties": 1,
        },
    ],
)
def test_accuracy(case):
    inputs = np.array(case["labels"]), np.array(case["reward_diff"])
    assert reward.accuracy(*inputs) == pytest.approx(case["accuracy_without_ties"])
    assert reward.accuracy_with_ties(*inputs) == pytest.approx(case["accuracy_with_ties"])


def test_frame_samplers():
    uniform, runs = (
        FrameSampling(reward_sampler="uniform"),
        FrameSampling(reward_sampler="multi_pts"),
    )
    assert uniform.indices(50, 3.1) == [0, 10, 20, 29, 39, 49]
    assert [len(uniform.indices(*clip)) for clip in ((50, 0.5), (3, 9), (10**5, 10**4))] == [
        4,
        2,
        768,
    ]
    assert runs.indices(40, 5) == [*range(6), *range(11, 17), *range(22, 28), *range(33, 39)]
    assert len(runs.indices(2, 0.1)) == 24
