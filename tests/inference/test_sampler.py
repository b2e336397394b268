"""The sampler's distribution, against transformers' processors; and the cache's attention."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import generation

from nemo_mm.engine import few_rows, key_value_cache
from nemo_mm.inference.generation import Sampling
from nemo_mm.inference.sampler import Sampler

SIZE, ROWS, DRAWS = 700, 720, 6000
EARLIER = [3, 650, 3]


def _logits():
    logits = torch.randn(ROWS, generator=torch.Generator().manual_seed(0))
    logits[[3, 127, 128, 650, 699, 710]] = torch.tensor([5.0, 4.5, 4.0, 5.5, 3.5, 9.0])
    return logits


def _draw(sampling, names, earlier=EARLIER):
    completions = [SimpleNamespace(name=name, ids=earlier) for name in names]
    return Sampler(sampling, SIZE).draw(_logits().repeat(len(names), 1), completions).T


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, []),
        ({"temperature": 0.6}, [generation.TemperatureLogitsWarper(0.6)]),
        ({"top_k": 4}, [generation.TopKLogitsWarper(4)]),
        ({"top_k": 9999}, []),
        ({"top_p": 0.3}, [generation.TopPLogitsWarper(0.3)]),
        ({"top_p": 0.95}, [generation.TopPLogitsWarper(0.95)]),  # beyond the first candidates
        (
            {"repetition_penalty": 1.5, "temperature": 2, "top_k": 50, "top_p": 0.7},
            [
                generation.RepetitionPenaltyLogitsProcessor(1.5),
                generation.TemperatureLogitsWarper(2.0),
                generation.TopKLogitsWarper(50),
                generation.TopPLogitsWarper(0.7),
            ],
        ),
    ],
)
def test_draws_follow_the_distribution(options, steps):
    adjusted = generation.LogitsProcessorList(steps)(
        torch.tensor([EARLIER]), _logits()[None, :SIZE]
    )
    expected = torch.distributions.Categorical(logits=adjusted[0])
    sampling = Sampling(**{"temperature": 1} | options)
    ids, log_probs, entropies = _draw(sampling, [(0, number) for number in range(DRAWS)])
    np.testing.assert_allclose(log_probs, expected.logits[ids.long()], atol=1e-5)
    np.testing.assert_allclose(entropies, float(expected.entropy()), atol=1e-5)
    shares = ids.long().bincount(minlength=SIZE) / DRAWS
    # A right sampler passes this bound of Kolmogorov and Smirnov 999 times in 1,000.
    for order in (torch.arange(SIZE), expected.probs.argsort()):
        assert (shares - expected.probs)[order].cumsum(0).abs().max() < 1.95 / DRAWS**0.5


def test_a_draw_depends_on_its_name_and_place_and_not_on_its_batch():
    sampling, names = Sampling(temperature=2), [(0, 1, number) for number in range(20)]
    ids = _draw(sampling, names)[0]
    assert ids[5:8].equal(_draw(sampling, names[5:8])[0])
    assert (ids == _draw(sampling, names, [*EARLIER, 1])[0]).sum() < 4


@pytest.mark.parametrize(("penalty", "expected"), [(1, 650), (2, 127)])
def test_a_greedy_draw_is_the_likeliest_real_token(penalty, expected):
    assert _draw(Sampling(repetition_penalty=penalty), [(0,)])[0] == expected


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_cache_attends_as_sdpa_while_completions_end_and_outgrow_it(
    window, as_on_a_gpu, monkeypatch
):
    if as_on_a_gpu:
        monkeypatch.setattr(key_value_cache, "_attention", key_value_cache.attention_by_products)
    torch.manual_seed(0)
    lengths, counts = [5, 2, 7], [2, 3, 1]
    cache = key_value_cache.KeyValueCache(lengths, counts, 2, torch.device("cpu"))
    prompts = torch.randn(2, sum(lengths), 2, 8)
    cache.entering = range(3)
    cache.store_prompts(1, *prompts)
    parts = zip(prompts.transpose(1, 2).split(lengths, 2), counts, strict=True)
    seen = [part for part, count in parts for _ in range(count)]
    for ended in ([0], [], [1, 2], [], [0], [], [1]):
        rows = cache.advance([row not in ended for row in range(len(seen))])
        query, new = torch.randn(len(rows), 2, 3, 8), torch.randn(2, len(rows), 2, 1, 8)
        seen = [torch.cat([seen[row], new[:, at]], 2) for at, row in enumerate(rows)]
        expected = [
            F.scaled_dot_product_attention(one, *both[:, :, -(window or 99) :], scale=0.3)
            for one, both in zip(query, seen, strict=True)
        ]
        torch.testing.assert_close(cache.attend(1, query, *new, 0.3, window), torch.stack(expected))


@pytest.mark.parametrize("rows", [1, 5, 64])
@torch.no_grad()
def test_a_few_rows_multiply_as_many_do(rows):
    torch.manual_seed(0)
    hidden, weight = torch.randn(rows, 1, 512), torch.randn(520, 512) / 20
    torch.testing.assert_close(few_rows.linear(hidden, weight), hidden @ weight.T)
