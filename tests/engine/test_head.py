"""The chunked, vocabulary-parallel head against a plain softmax."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import run_ranks


def _problem(vocabulary, targets):
    generator = torch.Generator().manual_seed(vocabulary)
    hidden, weight, extra = (
        torch.randn(size, generator=generator) for size in ((targets, 8), (16, 8), (targets, 1))
    )
    weight[vocabulary:] = 100  # padding that would swamp the softmax
    return (
        hidden,
        weight,
        extra,
        torch.randint(vocabulary, (targets,), generator=generator),
        torch.randn(targets, generator=generator),
    )


def _ours(vocabulary, targets, chunk):
    from nemo_mm.engine import head

    dist.init_process_group("gloo")
    head.CHUNK_LOGITS = chunk
    hidden, weight, extra, ids, upstream = _problem(vocabulary, targets)
    first = 8 * dist.get_rank()
    columns = torch.tensor([3] if first == 0 else [], dtype=torch.long)
    leaves = [
        x.clone().requires_grad_()
        for x in (hidden, weight[first : first + 8], extra[:, : len(columns)])
    ]
    shard = head.VocabularyShard(
        first=first,
        real_rows=max(vocabulary - first, 0),
        size=vocabulary,
        group=dist.group.WORLD,
        extra_columns=columns,
    )
    log_probs = head.target_log_probs(leaves[0], leaves[1], ids, shard, leaves[2])
    log_probs.backward(upstream)
    return [x.detach().numpy() for x in (log_probs, *(leaf.grad for leaf in leaves))]


@pytest.mark.parametrize(
    ("vocabulary", "targets", "chunk"),
    [(13, 11, 1000), (13, 11, 24), (5, 7, 16), (13, 0, 1000)],
    ids=["one_chunk", "many_chunks", "a_rank_of_padding", "no_targets"],
)
def test_values_and_gradients(vocabulary, targets, chunk, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    first, second = run_ranks(2, _ours, vocabulary, targets, chunk)
    *leaves, ids, upstream = _problem(vocabulary, targets)
    hidden, weight, extra = (leaf.requires_grad_() for leaf in leaves)
    logits = (hidden @ weight[:vocabulary].T).index_add(1, torch.tensor([3]), extra)
    expected = logits.log_softmax(1).gather(1, ids[:, None])[:, 0]
    expected.backward(upstream)
    pairs = [
        (first[0], expected.detach()),
        (second[0], expected.detach()),
        (first[1] + second[1], hidden.grad),
        (np.concatenate([first[2], second[2]]), weight.grad),
        (first[3], extra.grad),
    ]
    for found, wanted in pairs:
        np.testing.assert_allclose(found, wanted, atol=1e-5)
