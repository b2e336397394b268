"""Qwen's towers, and what trains on them. `test_families.py` compares them with transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.utils.flop_counter import FlopCounterMode

from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.data.formats.rated_videos import question
from nemo_mm.engine.tower_attention import TowerAttention
from nemo_mm.errors import ConfigError
from nemo_mm.models.family import family_of
from tests.support import datasets, parity, tiny_families
from tests.support.commands import nemo_mm
from tests.support.ranks import FROZEN_LLM, FROZEN_TOWER, LORA, TP2, curve, run_ranks, train
from tests.support.samples import noise_image, write_records, write_video


def start(name, *more):
    """Write a tiny model and `data.jsonl`, and return the overrides for `train`."""
    chats = parity.write_data(has_video=True)
    everything = parity.overrides(tiny_families.save(name), len(chats), *more)
    return everything[everything.index("~llm") :]


def encoder_and_media(name):
    """Our encoder with the tiny model's weights, and two images and a clip for it."""
    processor = datasets.prepared("unused", *start(name))[1]
    encoder = family_of(processor.spec).build_encoder(processor.spec, recompute=False)
    weights = parity.load_theirs(name)[0].model.visual.state_dict()
    encoder.load_state_dict({key: weights[key.partition(".")[2]] for key in encoder.state_dict()})
    library = processor.library(SourceOptions(), Path())
    names = [("image", "wide.png"), ("video", "clip.mkv"), ("image", "tall.png")]
    items = library.describe_all(names)
    return processor.spec, encoder, list(map(library.load, items)), items


def stand_in(calls, fault=None):
    """Follows the documentation of torch's variable-length kernel, which has no CPU build."""

    def kernel(query, key, value, cu_q, cu_k, max_q, max_k):
        assert cu_q.dtype == torch.int32 and cu_q.equal(cu_k) and cu_q[-1] == len(query)
        assert max_q == max_k == cu_q.diff().max()
        calls.append(len(query))
        span = torch.bucketize(torch.arange(len(query)), cu_q, right=True)
        visible = (span[:, None] == span) | (fault == "leaks")
        key = key.detach() + 0 * key if fault == "no_gradient" else key
        heads = (x.transpose(0, 1) for x in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*heads, visible).transpose(0, 1)

    return kernel


def test_the_gpus_kernel_takes_all_images_in_one_call_a_layer(monkeypatch):
    _, encoder, inputs, items = encoder_and_media("qwen2_5_vl")
    expected, calls = encoder.encode_items(inputs, items, torch.tensor), []
    monkeypatch.setattr(varlen, "varlen_attn", stand_in(calls))
    encoder.attention.uses_flash = True
    found = encoder.encode_items(inputs, items, torch.tensor)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert calls == [sum(item.patches for item in items)] * 3


def _check_tower(fault):
    from nemo_mm.engine.kernel_check import check_tower

    varlen.varlen_attn, attention = stand_in([], fault), TowerAttention(2, 72)
    attention.uses_flash = True
    check_tower(attention, torch.device("cpu"), torch.bfloat16)
    return "passed"


@pytest.mark.slow
def test_the_self_check_refuses_only_a_wrong_kernel_for_the_tower():
    assert run_ranks(1, _check_tower, None) == ["passed"]
    for fault in ("leaks", "no_gradient"):
        with pytest.raises(ConfigError, match=r"tower's attention.*use_flash_attention=false"):
            run_ranks(1, _check_tower, fault)


def test_casting_the_weights_leaves_the_towers_angles_exact():
    encoder, places = encoder_and_media("qwen3_vl")[1], torch.tensor([[3, 251], [127, 90]])
    exact = encoder._rotation(places)
    assert encoder.to(torch.bfloat16)._rotation(places).equal(exact) and not [*encoder.buffers()]


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_the_counted_work_is_what_torch_counts(name):
    spec, encoder, inputs, items = encoder_and_media(name)
    with sdpa_kernel(SDPBackend.MATH), torch.no_grad():
        with FlopCounterMode(display=False) as tower:
            hidden = encoder.encode_items(inputs, items, torch.tensor)
        with FlopCounterMode(display=False) as mergers:
            encoder.project([hidden[None]], items)
    per_frame = family_of(spec).encoder_cost(spec, tower_trains=False).flops
    # Windows at an image's edge are smaller than they are counted.
    assert per_frame * sum(item.work for item in items) == pytest.approx(
        tower.get_total_flops() + 3 * mergers.get_total_flops(), rel=0.02 if "2_5" in name else 1e-4
    )


@pytest.mark.slow
def test_a_plan_counts_the_tokens_that_the_pixel_limits_leave():
    overrides = ["+conf=demo", *start("qwen3_vl"), "--gpus=2"]
    # A photo in 4:3 becomes 18 x 13 tokens within this limit.
    photo = ("model.data.num_frames=null", "model.data.image_max_pixels=16384")
    assert f"have {256 + 18 * 13} tokens" in nemo_mm("plan", *overrides, *photo).out
    assert "As configured" in nemo_mm("plan", *overrides).out


@pytest.mark.slow
def test_freezing_the_tower_does_not_freeze_its_mergers():
    overrides = start("qwen3_vl", FROZEN_TOWER, FROZEN_LLM, "trainer.max_steps=2")
    train("run", "data.jsonl", *overrides)
    nemo_mm("export", "run", "export")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("qwen3_vl", "export"))
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {name for name in before if "merger" in name}
    assert any("deepstack_merger_list.1" in name for name in changed)


@pytest.mark.slow
def test_an_export_keeps_the_pixel_limits_and_the_weights_for_drafting():
    limits = {"image_min": 1600, "image_max": 2000, "video_max": 320}
    overrides = start("qwen3_vl", *(f"model.data.{k}_pixels={v}" for k, v in limits.items()))
    weights = load_file("qwen3_vl/model.safetensors") | {"mtp.fc.weight": torch.randn(4, 8)}
    save_file(weights, "qwen3_vl/model.safetensors", {"format": "pt"})
    train("run", "data.jsonl", *overrides, "trainer.max_steps=1")
    nemo_mm("export", "run", "export")
    assert load_file("export/model.safetensors")["mtp.fc.weight"].equal(weights["mtp.fc.weight"])
    part = datasets.run_data("data.jsonl", *overrides).corpus.parts[0]
    published, exported = map(parity.AutoProcessor.from_pretrained, ("qwen3_vl", "export"))
    for at, chat in ((0, parity.CHATS[0]), (len(parity.CHATS), parity.VIDEO_CHAT)):
        (sample,) = part.samples(at)
        pixels = list(map(part.library.load, sample.media))
        parity.assert_same_inputs(parity.their_inputs(exported, chat), sample, pixels)
        assert parity.their_inputs(published, chat)["input_ids"].numel() != len(sample.tokens)


@pytest.mark.slow
def test_cached_features_give_the_same_run():
    overrides = start("qwen3_vl", FROZEN_TOWER, "trainer.max_steps=2", "model.data.cache_dir=cache")
    cached = [*overrides, "model.data.feature_cache_gib=1"]
    plain, cold = train("plain", "data.jsonl", *overrides), train("cold", "data.jsonl", *cached)
    assert len([*Path("cache/features").glob("*/*/*.entry")]) == 3
    warm = train("warm", "data.jsonl", *cached, TP2, ranks=2)
    assert curve(cold) == pytest.approx(curve(plain), rel=1e-5)
    assert curve(warm) == pytest.approx(curve(plain), rel=1e-4)
    work = [run[0]["model_flops_per_second"] * run[0]["step_seconds"] for run in (warm, plain)]
    assert work[0] < work[1]
    train("smaller", "data.jsonl", *cached, "model.data.image_max_pixels=2000")
    assert len([*Path("cache/features").glob("*/*/*.entry")]) > 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_dpo_scores_both_answers_as_transformers_does(name):
    parity.skip_if_their_video_is_misplaced(name)
    overrides = start(name, "model.objective=dpo", "model.global_batch_size=2", FROZEN_TOWER)
    chats, other = [parity.CHATS[3], parity.VIDEO_CHAT], {"type": "text", "text": "Not at all."}
    sides = {
        "chosen": chats,
        "rejected": [[chat[0], {"role": "assistant", "content": [other]}] for chat in chats],
    }
    pairs = [dict(zip(sides, pair, strict=True)) for pair in zip(*sides.values(), strict=True)]
    first, second = train("run", write_records("b.jsonl", pairs), *overrides, "trainer.max_steps=2")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5) and second["loss"] < first["loss"]
    model, processor = parity.load_theirs(name)
    for side, its_chats in sides.items():
        total = 0
        for chat in its_chats:
            inputs = parity.their_inputs(processor, chat)
            scores = model(**inputs).logits[0, :-1].log_softmax(1)
            scores = scores.gather(1, inputs["input_ids"][0, 1:, None])[:-1]  # up to the EOS
            total += scores[-len(chat[1]["content"][0]["text"]) - 1 :].sum().item()
        assert first[f"logps/{side}"] == pytest.approx(total / 2, rel=1e-5)


@pytest.mark.slow
def test_the_video_reward_model_reads_what_transformers_computes():
    """As in VideoAlign: Qwen2-VL with LoRA, a token per dimension, and limits on a frame's area."""
    reward = ["eval_dim=[VQ,MQ,TA]", "output_dim=3", "use_special_tokens=true"]
    reward += ["prompt_template_type=detailed_special"]
    overrides = start(
        *("qwen2_vl", "model.objective=reward", *(f"model.reward.{key}" for key in reward)),
        *("model.data.video_min_pixels=512", "model.data.video_max_pixels=1024"),
        *(*LORA, FROZEN_TOWER, "model.global_batch_size=1"),
    )
    write_video("other.mkv", [noise_image(at, 12, 20) for at in range(6)], 3, "ffv1")
    Path("a.csv").write_text("path_A,path_B,prompt,VQ,MQ,TA\nclip.mkv,other.mkv,fog,A,same,B\n")
    lines = train("run", "a.csv", *overrides, "trainer.max_steps=4")
    assert lines[-1]["loss"] < lines[0]["loss"]
    train("still", "a.csv", *overrides, "trainer.max_steps=1", "model.optim.lr=1e-12")
    nemo_mm("export", "still", "export")
    scores = json.loads(nemo_mm("score", "export", "--video=clip.mkv", "--prompt=fog").out)

    model, processor = parity.load_theirs("qwen2_vl")
    tokens = [f"<|{name}_reward|>" for name in ("VQ", "MQ", "TA")]
    processor.tokenizer.add_tokens(tokens, special_tokens=True)
    processor.video_processor.size = {"shortest_edge": 512, "longest_edge": 1024}
    asked = question("fog", datasets.prepared("a.csv", *overrides)[0].reward).partition("\n")[2]
    parts = [{"type": "video", "video": "clip.mkv"}, {"type": "text", "text": asked}]
    chat = [{"role": "user", "content": parts}]
    inputs, weights = parity.their_inputs(processor, chat), load_file("export/model.safetensors")
    model.model.language_model.embed_tokens.weight.data = weights["model.embed_tokens.weight"]
    outputs = model.model(**inputs).last_hidden_state[0] @ weights["head.weight"].T
    for at, token in enumerate(processor.tokenizer.convert_tokens_to_ids(tokens)):
        expected = outputs[inputs["input_ids"][0] == token, at].item()
        assert scores[tokens[at][2:4]] == pytest.approx(expected, abs=1e-4)
