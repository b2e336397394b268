"""Build NeVA's and LLaMA-Factory's padded batches, for code that expects them.

We train on neither.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from nemo_mm.data.packs.algorithms import greedy_knapsack
from nemo_mm.data.sample import IGNORE_INDEX

if TYPE_CHECKING:
    from torch import Tensor


_NEVA_ALIGNMENT = 64


def neva_collate(
    instances: Sequence[Mapping[str, Any]], eod_mask_loss: bool = False, eos_id: int | None = None
) -> dict[str, "Tensor"]:
    """Collate instances into a padded batch, as NeVA does.

    An instance has `tokens`, shifted `labels`, `media`, and if packed `cu_seqlens`.
    `media` is [images, 3, height, width] or [videos, frames, 3, height, width].
    """
    import torch

    length = -(-max(len(item["tokens"]) for item in instances) // _NEVA_ALIGNMENT) * _NEVA_ALIGNMENT
    tokens, labels = (
        _stack([np.asarray(item[name], np.int64) for item in instances], fill, length)
        for name, fill in (("tokens", 0), ("labels", -1))
    )
    is_packed = "cu_seqlens" in instances[0]
    trained = (labels != -1) & ((tokens != eos_id) if eod_mask_loss and not is_packed else True)
    media = [np.asarray(item["media"], np.float32) for item in instances]
    batch = {
        "tokens": tokens.clip(0),
        "labels": labels.clip(0),
        "loss_mask": trained.astype(np.float32),
        "media": _stack([item[:, None] if item.ndim == 4 else item for item in media], 0),
        **(_packed_layout(instances, length) if is_packed else _plain_layout(*tokens.shape)),
    }
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def _plain_layout(batch_size: int, length: int) -> dict[str, Any]:
    hidden = np.triu(np.ones((1, 1, length, length), bool), 1)
    return {"position_ids": np.tile(np.arange(length), (batch_size, 1)), "attention_mask": hidden}


def _packed_layout(instances: Sequence[Mapping[str, Any]], length: int) -> dict[str, Any]:
    bounds = [np.union1d(item["cu_seqlens"], [length]).astype(np.int32) for item in instances]
    positions = [
        np.concatenate([np.arange(stop - start) for start, stop in pairwise(cu_seqlens)])
        for cu_seqlens in bounds
    ]
    return {
        "position_ids": np.array(positions, np.int64),
        "attention_mask": np.ones((len(instances), length), np.int64),
        "cu_seqlens": _stack(bounds, length),
    }


def knapsack_rows(
    samples: Sequence[Mapping[str, Any]], cutoff_len: int, pad_id: int, neat_packing: bool = True
) -> dict[str, Any]:
    """Pack samples into LLaMA-Factory's packed sequences of `cutoff_len + 1` tokens.

    Each sample has `input_ids` and `labels`.
    """
    lengths = [len(sample["input_ids"]) for sample in samples]
    bins = greedy_knapsack(lengths, cutoff_len, range(len(samples)))
    columns = {  # each with its padding; a sample's first token is no target of the one before
        "input_ids": (lambda at, _: samples[at]["input_ids"], pad_id),
        "labels": (lambda at, _: [IGNORE_INDEX, *samples[at]["labels"][1:]], IGNORE_INDEX),
        "position_ids": (lambda at, _: range(lengths[at]), 0),
        "attention_mask": (
            lambda at, n: [n if neat_packing else 1] * lengths[at],
            int(not neat_packing),
        ),
    }
    return {
        name: _stack(
            [np.concatenate([of(at, n) for n, at in enumerate(members, 1)]) for members in bins],
            fill,
            cutoff_len + 1,
        )
        for name, (of, fill) in columns.items()
    }


def _stack(arrays: Sequence[Any], fill: int, length: int = 0) -> Any:
    """Pad every axis to the largest, and the first to at least `length`."""
    shape = np.max([array.shape for array in arrays], axis=0)
    shape[0] = max(shape[0], length)
    padding = ([(0, int(gap)) for gap in shape - array.shape] for array in arrays)
    return np.stack(
        [np.pad(a, p, constant_values=fill) for a, p in zip(arrays, padding, strict=True)]
    )
