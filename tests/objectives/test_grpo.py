"""GRPO: its maths against TRL's values, a whole step against transformers, and every layout."""

import json
import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

from nemo_mm.config.grpo_schema import GrpoConfig
from nemo_mm.errors import UserError
from nemo_mm.objectives import grpo_advantages, grpo_loss
from nemo_mm.objectives.grpo import Grpo
from nemo_mm.utils.files import read_metrics
from tests.support import models, parity, plain_models, tiny_families
from tests.support.commands import nemo_mm
from tests.support.ranks import (
    CP2,
    EP2,
    EXPERTS,
    FROZEN_TOWER,
    INTERLEAVED,
    LORA,
    OVERLAP,
    PP2,
    RECOMPUTE,
    SP,
    TP2,
    roll_back,
    run_ranks,
    train,
    train_rank,
)
from tests.support.samples import golden, noise_image, write_records

CASES = golden("post_training.json")
TOLERANCE = {"rtol": CASES["rtol"], "atol": CASES["atol"]}
REWARDS = '''
import json, os, re

def even(completion_ids, prompts, **columns):
    """The share of even ids. It notes what it has seen."""
    with open(f"seen_{os.getpid()}.jsonl", "a") as file:
        for ids, prompt in zip(completion_ids, prompts):
            text = re.sub("0x[0-9A-F]+", "", str(prompt))  # without an image's address
            file.write(json.dumps([columns["trainer_state"].global_step, text, ids]) + "\\n")
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

def rare(completion_ids, **columns):
    return [float(ids[0] % 7 == 0) for ids in completion_ids]

def same(completion_ids, **columns):
    return [0.1] * len(completion_ids)
'''


def grpo(*options, reward="even"):
    Path("rewards.py").write_text(REWARDS)
    own = (f"reward_funcs=[rewards.py:{reward}]", "num_generations=4", "max_completion_length=6")
    return ["model.objective=grpo", *(f"model.grpo.{option}" for option in (*own, *options))]


def take_seen():
    """The step, prompt and ids of every completion that has been scored since the last call."""
    lines = [line for path in Path().glob("seen_*") for line in path.read_text().splitlines()]
    for path in Path().glob("seen_*"):
        path.unlink()
    return list(map(json.loads, lines))


def by_id(name):
    return pytest.mark.parametrize("case", CASES[name]["cases"], ids=lambda case: case["id"])


@by_id("grpo_advantages")
def test_advantages_and_their_metrics_are_trls(case):
    rewards, options = np.array(case["inputs"]["rewards"], float).T, case["options"]
    found = grpo_advantages(torch.tensor(rewards), **options)
    np.testing.assert_allclose(found, case["expected"]["advantages"], **TOLERANCE)
    grouped = rewards.reshape(-1, options["num_generations"], rewards.shape[1])
    metrics = Grpo(GrpoConfig(**options)).reward_metrics(grouped, ["f0", "f1"][: rewards.shape[1]])
    assert metrics == pytest.approx(case["expected"]["metrics"], rel=1e-5, abs=1e-6)


def test_a_completion_without_a_reward_is_in_no_statistic():
    rewards = torch.tensor([1, math.nan, 0, math.nan, math.nan, 3, 0.1, 0.1, 0.1])
    half = 0.5 / (0.5**0.5 + 1e-4)
    expected = [half, 0, -half, *[0] * 6]
    assert grpo_advantages(rewards, num_generations=3).tolist() == pytest.approx(expected, abs=1e-6)


def padded(rows):
    tensors = [torch.tensor(row, dtype=torch.float64) for row in rows or ()]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True) if rows else None


@by_id("grpo_loss")
def test_the_loss_and_its_gradient_are_trls(case):
    inputs, expected = case["inputs"], case["expected"]
    log_probs = padded(inputs["logps"]).requires_grad_()
    mask = padded([[1] * len(row) for row in inputs["logps"]])
    mask[inputs["masked_completions"]] = 0
    loss = grpo_loss(
        log_probs,
        torch.tensor(inputs["advantages"], dtype=torch.float64),
        mask,
        old_log_probs=padded(inputs["old_logps"]),
        ref_log_probs=padded(inputs["ref_logps"]),
        sampling_log_probs=padded(inputs.get("sampling_logps")),
        **case["options"],
    )
    loss.backward()
    np.testing.assert_allclose(loss.item(), expected["loss"], **TOLERANCE)
    np.testing.assert_allclose(log_probs.grad, padded(expected["grad_logps"]), **TOLERANCE)


def their_gradient_norm(folder, chats, seen, temperature):
    """DAPO's gradient in plain transformers, with each completion a sequence of its own."""
    model, processor = parity.load_theirs(folder)
    groups, loss = defaultdict(list), 0
    for _, prompt, ids in seen:
        groups[prompt].append(ids)
    assert len(groups) == len(chats)
    template = processor.apply_chat_template
    processor.apply_chat_template = lambda chat: template(chat, add_generation_prompt=True)
    for chat in chats:
        (group,) = [ids for text, ids in groups.items() if chat[-1]["content"][-1]["text"] in text]
        rewards = np.array([np.mean(np.array(ids) % 2 == 0) for ids in group])
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        for ids, advantage in zip(group, advantages, strict=True):
            model.model.rope_deltas = None  # Qwen would keep those of an earlier prompt
            # In a second call, a sampled image token is not taken for a place of features.
            first = model(**parity.their_inputs(processor, chat), use_cache=True)
            rest = model(input_ids=torch.tensor([ids]), past_key_values=first.past_key_values)
            logits = torch.cat([first.logits[0, -1:], rest.logits[0, :-1]])
            log_probs = (logits[:, : len(processor.tokenizer)] / temperature).log_softmax(1)
            loss = loss - advantage * log_probs[range(len(ids)), ids].sum()
    (loss / sum(len(ids) for *_, ids in seen)).backward()
    return torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])


@pytest.mark.slow_matrix(every=4)
@pytest.mark.parametrize(
    ("family", "route"),
    [
        ("qwen3_vl", "auto"),
        ("gemma3", "auto"),
        ("llava_onevision", "auto"),
        ("gemma3", "transformers"),
    ],
)
def test_a_steps_gradient_is_that_of_transformers(family, route):
    folder = tiny_families.save(family)
    written = parity.write_data(has_video=family != "gemma3")
    chats = [chat[:-1] for chat in written if chat != parity.CHATS[1]]
    write_records("data.jsonl", [{"messages": chat} for chat in chats])
    more = (*grpo("temperature=0.7"), "trainer.max_steps=1", f"model.route={route}")
    run_ranks(1, train_rank, parity.overrides(folder, len(chats), *more))
    (line,) = read_metrics(Path("run/metrics.jsonl"))
    expected = their_gradient_norm(folder, chats, take_seen(), 0.7)
    assert line["grad_norm"] == pytest.approx(expected.item(), rel=1e-4)


STEPS = ("trainer.max_steps=3", "model.data.valid_size=3", "model.optim.lr=1e-4")
VARIANTS = {
    "dapo": lambda: grpo(),
    "kl": lambda: [
        *grpo("beta=0.3", "loss_type=grpo", "num_iterations=2", "epsilon=0.01", "temperature=0.8"),
        FROZEN_TOWER,
    ],
    "dynamic": lambda: [
        *grpo("dynamic_sample=true", "loss_type=dr_grpo", "scale_rewards=batch", reward="rare"),
        *LORA,
    ],
    "experts": lambda: [*grpo("importance_sampling_level=sequence", "num_iterations=2"), *EXPERTS],
}
WAYS = {
    "tp2_pp2": (4, TP2, PP2),
    "split_groups": (1, "model.micro_batch_tokens=8"),
    "dp3": (3, *OVERLAP, "model.optim.overlap_param_sync=true"),
    "sp_interleaved": (4, TP2, SP, PP2, INTERLEAVED, RECOMPUTE),
    "cp2": (2, CP2),
    "ep2": (2, EP2),
}


def figures(metrics):
    # The experts' balance is that of a micro-batch, and has no weight here.
    left_out = ("second", "memory", "mfu", "aux_loss")
    return {
        (line["step"], name): value
        for line in metrics
        for name, value in line.items()
        if not any(word in name for word in left_out)
    }


@pytest.mark.slow_matrix(every=4)
@pytest.mark.parametrize(
    ("variant", "ways"),
    [
        ("kl", ["tp2_pp2", "split_groups"]),
        ("dapo", ["sp_interleaved", "cp2"]),
        ("dynamic", ["dp3"]),
        ("experts", ["ep2"]),
    ],
)
def test_no_layout_changes_a_completion_or_a_figure(variant, ways, mixed_data):
    options = (*VARIANTS[variant](), *STEPS)
    expected, completions = figures(train("one", mixed_data, *options)), sorted(take_seen())
    assert expected[3, "grad_norm"] > 0.01
    for way in ways:
        ranks, *layout = WAYS[way]
        found = figures(train(way, mixed_data, *options, *layout, ranks=ranks))
        assert sorted(take_seen()) == completions
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [True, False])
def test_dynamic_sampling_draws_on_and_resumes_bit_for_bit(streams):
    Path("shards").mkdir()
    for shard in range(6):
        write_records(f"shards/{shard}.jsonl", [{"prompt": f"{shard} {n}?"} for n in range(5)])
    saves = "exp_manager.checkpoint_callback_params.every_n_train_steps=2"
    options = (
        *grpo("dynamic_sample=true", "beta=0.1", reward="rare"),
        "trainer.max_steps=4",
        *(f"model.data.streaming={streams}", "model.data.streaming_window=1"),
        "model.data.num_workers=1",
        saves,
    )
    whole = train("whole", "shards", *options)
    assert whole[1]["consumed_samples"] > 16 and whole[-1]["kl"] > 0
    resumed = train(roll_back("whole", 2, "resumed"), "shards", *options)
    assert figures(resumed) == figures(whole)
    models.assert_same_bits(models.saved_tensors("resumed"), models.saved_tensors("whole"))


def test_completions_without_an_advantage_are_not_computed_but_count(mixed_data):
    """With a KL term they all run, and at step 1 that term has no gradient."""
    (skipped,), (computed,) = (
        train(run, mixed_data, *grpo(beta, reward="rare"), "trainer.max_steps=1")
        for run, beta in (("a", "beta=0"), ("b", "beta=0.1"))
    )
    assert 0 < skipped["frac_reward_zero_std"] < 1
    assert skipped["grad_norm"] == pytest.approx(computed["grad_norm"], rel=1e-5)
    work = [line["model_flops_per_second"] * line["step_seconds"] for line in (skipped, computed)]
    assert work[0] < 0.9 * work[1]


@pytest.mark.parametrize("options", [(), ("mask_truncated_completions=true",)])
def test_a_step_may_have_nothing_to_learn(options, mixed_data):
    settings = grpo("max_completion_length=1", *options, reward="same")
    lines = train("run", mixed_data, *settings, *STEPS)
    assert [(line["loss"], line["grad_norm"], line["skipped_steps"]) for line in lines[:3]] == [
        (0, 0, 0)
    ] * 3
    assert lines[-1]["eval_reward"] == pytest.approx(0.1)


def test_a_broken_image_leaves_its_group_out(mixed_data):
    noise_image(0).save("good.png")
    Path("bad.png").write_bytes(Path("good.png").read_bytes()[:200])
    data = write_records("a.jsonl", [{"prompt": n, "image": f"{n}.png"} for n in ("good", "bad")])
    limits = ("model.data.skip_bad_records=1", "model.global_batch_size=2", "trainer.max_steps=1")
    train("run", data, *grpo(), *limits, PP2, ranks=2)
    assert ["good" in prompt for _, prompt, _ in take_seen()] == [True] * 4


@pytest.mark.slow
def test_an_encoder_decoder_samples_and_trains():
    plain_models.save("t5")
    more = (*grpo("beta=0.1"), "trainer.max_steps=2", "model.global_batch_size=2")
    lines = train("run", "data.jsonl", *models.restored("t5"), *more)
    assert lines[0]["kl"] < 1e-10 < lines[1]["kl"] and lines[1]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("model.grpo.num_generations=1", "a whole number from 2"),
        ("model.grpo.loss_type=bnpo", "dr_grpo"),
        ("model.grpo.reward_funcs=[]", "reward_funcs is empty"),
        ("model.grpo.max_completion_length=4096", "leaves no room for a prompt"),
        ("model.grpo.sync_ref_model=true", "beta above 0"),
        ("model.data.train_on_prompt=true", "only completions are trained"),
    ],
)
def test_what_cannot_work_is_refused(option, words, mixed_data):
    with pytest.raises(UserError, match=words):
        train("run", mixed_data, *grpo(), option)


@pytest.mark.slow
def test_the_demo_learns_from_the_image():
    nemo_mm("train", "+conf=demo_grpo", "exp_manager.explicit_log_dir=run")
    rewards = [line["reward"] for line in read_metrics(Path("run/metrics.jsonl")) if "loss" in line]
    assert np.mean(rewards[-10:]) - np.mean(rewards[:10]) > 0.4
    outputs = [nemo_mm("evaluate", "run", "--json", *more) for more in ((), ("--shuffle-media",))]
    summaries = [json.loads(output.out) for output in outputs]
    seen, shuffled = (summary["exact_match"] for summary in summaries)
    # Its steps are ranked by the reward, which is an exact match too.
    assert "(eval_reward " in outputs[0].err and summaries[0]["reward"] == pytest.approx(seen)
    assert seen > 0.6 and shuffled < 0.35
