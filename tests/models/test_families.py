"""Each published family computes what transformers does, in any layout, and exports as itself."""

from pathlib import Path

import pytest

from nemo_mm.models.family import FAMILIES, LanguageFamily
from nemo_mm.utils.files import read_metrics
from tests.support import models, parity, tiny_families
from tests.support.commands import nemo_mm
from tests.support.ranks import (
    CP2,
    FROZEN_TOWER,
    PP2,
    RECOMPUTE,
    SP,
    SPREAD,
    TP2,
    curve,
    run_ranks,
    train_rank,
)

# LLaVA has tests of its own, as it is also what models from parts are.
NAMES = [
    name
    for name, family in FAMILIES.built_in.items()
    if not issubclass(family, LanguageFamily) and name != "llava"
]
TILES = dict.fromkeys(("smolvlm", "idefics3"), ("model.data.do_image_splitting=true",))
WITHOUT_VIDEO = ("idefics3", "llava_next", "gemma3")


def prepare(name):
    chats = parity.write_data(has_video=name not in WITHOUT_VIDEO)
    return chats, parity.overrides(tiny_families.save(name), len(chats), *TILES.get(name, ()))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow_matrix(every=6)
def test_ids_pixels_logits_gradients_and_export_equal_transformers(name):
    parity.skip_if_their_video_is_misplaced(name)
    chats, overrides = prepare(name)
    ((loss, gradients, samples, pixels),) = run_ranks(1, parity.our_step, overrides)
    model, processor = parity.load_theirs(name)
    inputs = [parity.their_inputs(processor, chat) for chat in chats]
    for given, sample, its_pixels in zip(inputs, samples, pixels, strict=True):
        parity.assert_same_inputs(given, sample, its_pixels)
    expected = parity.their_loss(model, inputs, samples)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    expected.backward()
    theirs = parity.their_gradients(model, name, *TILES.get(name, ()))
    parity.assert_same_gradients(models.whole_tensors([gradients]), theirs)

    run_ranks(1, train_rank, [*overrides, "trainer.max_steps=1"])
    nemo_mm("export", "run", "export")
    exported, its_processor = parity.load_theirs("export")
    assert (type(exported), type(its_processor)) == (type(model), type(processor))
    inputs = [parity.their_inputs(its_processor, chat) for chat in chats]
    (logits,) = run_ranks(1, parity.our_logits, "run", samples)
    parity.assert_same_logits(logits, exported, inputs)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_tp2_by_pp2_equals_one_process(name):
    _, overrides = prepare(name)
    ((loss, gradients, *_),) = run_ranks(1, parity.our_step, overrides)
    layout = [TP2, SP, PP2, RECOMPUTE, "model.micro_batch_tokens=128"]
    outcomes = run_ranks(4, parity.our_step, [*overrides, *layout])
    assert outcomes[-1][0] == pytest.approx(loss, rel=1e-5)
    found = models.whole_tensors([outcome[1] for outcome in outcomes])
    parity.assert_same_gradients(found, models.whole_tensors([gradients]))


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "gemma3"])
@pytest.mark.slow
def test_context_parallelism_equals_one_process(name):
    """Between them they have M-RoPE, DeepStack, experts, windows, and images that see ahead."""
    _, overrides = prepare(name)
    expected = pytest.approx(figures("one", 1, overrides), rel=1e-4)
    assert figures("cp3", 3, overrides, "model.context_parallel_size=3", RECOMPUTE) == expected


@pytest.mark.slow
def test_a_published_tower_spread_over_stages_equals_one_process():
    overrides = [*prepare("qwen2_5_vl")[1], FROZEN_TOWER, "model.micro_batch_tokens=128"]
    expected = pytest.approx(figures("one", 1, overrides), rel=1e-4)
    assert figures("spread", 4, overrides, PP2, TP2, SPREAD) == expected


def test_linear_attention_refuses_context_parallelism():
    output = nemo_mm("plan", *prepare("qwen3_5")[1], CP2, "--gpus=2")
    assert "context_parallel_size=2 cannot be used" in output.out and "Qwen3.5" in output.out


def figures(run, ranks, overrides, *layout):
    more = (f"exp_manager.explicit_log_dir={run}", "trainer.max_steps=2", *layout)
    run_ranks(ranks, train_rank, [*overrides, *more])
    lines = read_metrics(Path(run, "metrics.jsonl"))
    return curve(lines) + [line["aux_loss"] for line in lines if "aux_loss" in line]
