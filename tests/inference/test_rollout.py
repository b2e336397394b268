"""Sampled completions, against passes without a cache and against one process."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nemo_mm.config.data_schema import SourceOptions
from nemo_mm.data.batches.micro_batch import collate
from nemo_mm.data.sample import IGNORE_INDEX
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.prompts import Question, prompt_sample
from nemo_mm.inference.rollout import Prompt
from tests.support import models, parity, plain_models, samples, tiny_families
from tests.support.ranks import (
    AUDIO,
    CP2,
    EP2,
    EXPERTS,
    FROZEN_TOWER,
    INTERLEAVED,
    LORA,
    PP2,
    SP,
    TP2,
    run_ranks,
    settings,
)

RECORDS = [
    {"image": "wide.png", "prompt": "Which side?"},
    {"prompt": "Why is that so, and what follows from it?"},
    {"image": ["tall.png", "wide.png"], "prompt": "What?"},
    {"image": "wide.png", "prompt": "Where?"},
    {"prompt": "é"},
]
COUNTS = [3, 1, 4, 2, 2]
# These texts end the completions at many different lengths.
SAMPLING = Sampling(
    max_new_tokens=14, temperature=0.8, stop=list("abcdefghijklmnopqrstuvw"), seed=3
)


def _prompts(processor, records):
    library = processor.library(SourceOptions(), Path())
    for key, (record, count) in enumerate(zip(records, COUNTS, strict=False)):
        question = Question("test", record)
        sample = prompt_sample(question.conversation(question.text), processor, library)
        pixels = list(map(library.load, sample.media))
        yield Prompt(
            sample=sample, pixels=pixels, library=library, key=(key,), count=count, tower_output={}
        )


def _uncached(stage, prompt, ids, size):
    """The logits before each of a completion's tokens, from one pass as in training."""
    sample = prompt.sample
    whole = replace(
        sample,
        tokens=np.append(sample.tokens, ids),
        labels=np.append(np.full(len(sample.tokens), IGNORE_INDEX), ids),
    )
    # Where the rollout has kept the tower's output, that must do without the pixels.
    host = replace(collate([(0, whole)], 1), pixels=[] if prompt.tower_output else prompt.pixels)
    batch = DeviceBatch(host, torch.device("cpu"), outputs=frozenset({"logits"}))
    batch.tower_output = prompt.tower_output
    with torch.no_grad():
        return stage(batch).logits[:, :size]


def _check_against_uncached(rollout, stage, prompts, groups, size):
    for prompt, group in zip(prompts, groups, strict=True):
        assert len({one.ids.tobytes() for one in group}) == prompt.count
        for one in group:
            logits = _uncached(stage, prompt, one.ids, size) / SAMPLING.temperature
            expected = torch.distributions.Categorical(logits=logits)
            log_probs = expected.log_prob(torch.tensor(one.ids))
            np.testing.assert_allclose(one.log_probs, log_probs, atol=1e-4)
            np.testing.assert_allclose(one.entropies, expected.entropy(), atol=1e-4)
            assert one.is_finished or len(one.ids) == SAMPLING.max_new_tokens
    assert len({len(one.ids) for group in groups for one in group}) > 2
    greedy = rollout.complete(prompts, Sampling(max_new_tokens=6))
    for prompt, group in zip(prompts, greedy, strict=True):
        best = _uncached(stage, prompt, group[0].ids, size).argmax(1).tolist()
        assert [one.ids.tolist() for one in group] == [best] * prompt.count


def _complete(overrides, records=RECORDS):
    """Return the completions of this replica's prompts by their keys."""
    from nemo_mm.engine.pipeline import wrap_for_training
    from nemo_mm.inference.local_rollout import LocalRollout

    with models.built(overrides) as (job, runtime, model):
        chunks = wrap_for_training(model.chunks, job.config.model.optim)
        rollout = LocalRollout(chunks, runtime, job.processor, job.config.model)
        prompts = list(_prompts(job.processor, records))
        if runtime.dims.dp > 1:  # the replicas get very unequal work
            prompts = prompts[:1] if runtime.dp_rank else prompts[1:]
        for prompt in prompts if runtime.pp_rank else ():
            prompt.pixels = []
        groups = rollout.complete(prompts, SAMPLING)
        assert rollout.complete([], SAMPLING) == []
        if FROZEN_TOWER in overrides and not runtime.pp_rank:
            assert all(len(one.tower_output) == len(one.sample.media) for one in prompts)
        if runtime.ranks.size == 1:
            size = len(job.processor.tokenizer)
            _check_against_uncached(rollout, model.chunks[0], prompts, groups, size)
        return {prompt.key: group for prompt, group in zip(prompts, groups, strict=True)}


def _assert_same(of_ranks, expected):
    assert {key for found in of_ranks for key in found} == expected.keys()
    for key, group in (item for found in of_ranks for item in found.items()):
        for one, other in zip(group, expected[key], strict=True):
            assert (one.ids.tolist(), one.is_finished) == (other.ids.tolist(), other.is_finished)
            np.testing.assert_allclose(one.log_probs, other.log_probs, atol=1e-4)
            np.testing.assert_allclose(one.entropies, other.entropies, atol=1e-4)


def _compare_layouts(base, ranks, *layouts):
    (expected,) = run_ranks(1, _complete, base)
    for layout in layouts:
        _assert_same(run_ranks(ranks, _complete, [*base, *layout]), expected)


def _demo(*more):
    parity.write_data(has_video=False)
    data = samples.write_mixed(Path(), 10)
    return settings("run", data, "model.micro_batch_tokens=128", *more)


def test_completions_are_those_of_uncached_passes_under_any_layout():
    # The ranks' vocab rows then meet inside one of the sampler's blocks.
    base = _demo(FROZEN_TOWER, "model.make_vocab_size_divisible_by=8")
    small_waves = "model.generation_cache_gib=1e-4"
    _compare_layouts(base, 2, (TP2, SP), (PP2, INTERLEAVED), (CP2, small_waves))


@pytest.mark.slow
def test_experts_and_adapters_sample_alike_under_any_layout():
    base = _demo(*EXPERTS, *LORA, "model.peft.lora_tuning.target_modules=[attention]")
    _compare_layouts(base, 4, (EP2, PP2), (EP2, CP2, TP2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_each_family_samples_as_it_trains(name):
    parity.write_data(has_video=False)
    base = parity.overrides(tiny_families.save(name), 1)
    _compare_layouts(base, 2, *[(TP2, SP)] * (name == "qwen3_5"))


@pytest.mark.slow
def test_a_model_that_hears_and_has_nemotrons_layers_samples_as_it_trains():
    layers = ["bias=true", "activation=squared-relu", "normalization=layernorm1p"]
    layers = [f"model.{option}" for option in (*layers, "rotary_percentage=0.5")]
    samples.write_audio("tone.wav", np.sin(np.arange(9000) / 9)[:, None], 16000)
    records = [RECORDS[0] | {"audio": "tone.wav"}, {"audio": "tone.wav", "prompt": "What?"}]
    run_ranks(1, _complete, _demo(*AUDIO, *layers, *LORA), [*records, *RECORDS[2:]])


@pytest.mark.slow
def test_a_model_wide_enough_for_the_kernel_of_few_rows_samples_as_it_trains():
    sizes = ("hidden_size=512", "ffn_hidden_size=512", "num_layers=2", "init_method_std=0.02")
    wide = [f"model.{size}" for size in sizes]
    run_ranks(1, _complete, _demo(*wide, *LORA, "model.peft.lora_tuning.target_modules=[o_proj]"))


def _complete_without_shared_features(overrides):
    """As for a module whose `generate` cannot repeat the tower's output, such as those of 5.17."""
    from nemo_mm.models.plain.stage import PlainStage

    PlainStage._repeats_features = property(lambda _: False, lambda *_: None)
    return _complete(overrides)


@pytest.mark.slow
def test_the_plain_route_samples_as_it_trains():
    parity.write_data(has_video=False)
    plain_models.save("mistral3")
    (expected,) = run_ranks(1, _complete, overrides := parity.overrides("mistral3", 1))
    _assert_same(run_ranks(1, _complete_without_shared_features, overrides), expected)
