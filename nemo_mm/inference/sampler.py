"""Draw tokens from logits whose vocabulary is split over the tensor ranks, without gathering them.

A draw is the largest logit after Gumbel noise is added. Rounding changes that far more rarely than
it changes a search in the cumulative sum. The noise is a hash, so no layout or batch changes it.
A draw first picks a block of token ids, and then a token in it: that gives the same distribution
with a hundredth of the noise.

In shapes, S counts the completions, V this rank's vocab rows and B the vocabulary's blocks.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.engine.device_batch import to_device
from nemo_mm.inference.generation import Continuation, Sampling

_BLOCK = 128
_EXCLUDED = -1e30  # unlike minus infinity, it gives 0 when it is multiplied by its probability
_FIRST_CANDIDATES = 256


@dataclass(frozen=True)
class Sampler:
    sampling: Sampling
    size: int
    """Only ids below this are drawn, or enter the softmax."""
    first: int = 0
    """The token id of this rank's first logit."""
    group: Any = None
    """The tensor ranks, if the vocabulary is split."""

    def draw(self, logits: Tensor, completions: Sequence[Continuation]) -> Tensor:
        """Return each completion's next token, its log-probability and the entropy, as [S, 3].

        A greedy token's figures are those at the temperature 1. The logits [S, V] are used up.
        """
        blocks, own = self._in_blocks(self._adjusted(logits.float(), completions))
        count = -(-self.size // _BLOCK)
        peaks = blocks.new_full((len(blocks), count), _EXCLUDED)
        peaks[:, own] = blocks.amax(2)
        peak = self._reduce(peaks, dist.ReduceOp.MAX).amax(1, keepdim=True)
        exponentials = blocks.sub_(peak[..., None]).exp()
        sums = blocks.new_zeros(2, *peaks.shape)
        sums[0, :, own] = exponentials.sum(2)
        sums[1, :, own] = exponentials.mul_(blocks).sum(2)
        total, weighted = self._reduce(sums).sum(2)
        if self.sampling.temperature:
            noise = to_device(torch.from_numpy(_gumbel(completions, _BLOCK + count)), blocks.device)
            block = (sums[0].log() + noise[:, _BLOCK:]).argmax(1)
            inside = self._block_logits(blocks, block - own.start)
            place = (inside + noise[:, :_BLOCK]).argmax(1)
        else:
            block = peaks.argmax(1)
            inside = self._block_logits(blocks, block - own.start)
            place = inside.argmax(1)
        log_probs = inside.gather(1, place[:, None])[:, 0] - total.log()
        columns = (block * _BLOCK + place, log_probs, total.log() - weighted / total)
        return torch.stack([column.double() for column in columns], 1)

    def _adjusted(self, logits: Tensor, completions: Sequence[Continuation]) -> Tensor:
        """Apply the penalty, the temperature, top-k and top-p, in transformers' order."""
        sampling = self.sampling
        logits[:, max(self.size - self.first, 0) :] = _EXCLUDED
        if (penalty := sampling.repetition_penalty) != 1:
            earlier = np.array([one.ids for one in completions], np.int64) - self.first
            is_here = (earlier >= 0) & (earlier < logits.shape[1])
            places = torch.from_numpy(np.stack([is_here.nonzero()[0], earlier[is_here]]))
            rows, columns = to_device(places, logits.device)
            seen = logits[rows, columns]
            logits[rows, columns] = torch.where(seen < 0, seen * penalty, seen / penalty)
        if not sampling.temperature:
            return logits
        if sampling.temperature != 1:
            logits.div_(sampling.temperature).clamp_(min=_EXCLUDED)
        if sampling.top_k:
            least = self._largest(logits, min(sampling.top_k, self.size))[:, -1:]
            logits.masked_fill_(logits < least, _EXCLUDED)
        if sampling.top_p < 1:
            logits.masked_fill_(logits < self._least_in_nucleus(logits), _EXCLUDED)
        return logits

    def _largest(self, logits: Tensor, count: int) -> Tensor:
        """Return the whole vocabulary's largest logits [S, count], in falling order."""
        largest = logits.topk(min(count, logits.shape[1])).values
        if not self._is_split:
            return largest
        parts = [torch.empty_like(largest) for _ in range(self.group.size())]
        dist.all_gather(parts, largest, group=self.group)
        return torch.cat(parts, 1).topk(count).values

    def _least_in_nucleus(self, logits: Tensor) -> Tensor:
        """Return the least logit that top-p keeps [S, 1]. Sorting all of them is rarely needed."""
        peak = self._reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX)
        wanted = self.sampling.top_p * self._reduce((logits - peak).exp_().sum(1, keepdim=True))
        count = _FIRST_CANDIDATES
        while True:
            largest = self._largest(logits, min(count, self.size))
            falls_short = (largest - peak).exp_().cumsum(1) < wanted
            if count >= self.size or not falls_short[:, -1].any():
                return largest.gather(1, falls_short[:, :-1].sum(1, keepdim=True))
            count *= 16

    def _in_blocks(self, logits: Tensor) -> tuple[Tensor, slice]:
        """Return [S, blocks, ids of a block] and which blocks those are. Ranks may share one."""
        before, count = self.first % _BLOCK, -(-self.size // _BLOCK)
        if (after := -(before + logits.shape[1]) % _BLOCK) or before:
            logits = F.pad(logits, (before, after), value=_EXCLUDED)
        start = min(self.first // _BLOCK, count - 1)  # a rank may hold nothing but padding
        blocks = logits.unflatten(1, (-1, _BLOCK))[:, : count - start]
        return blocks, slice(start, start + blocks.shape[1])

    def _block_logits(self, blocks: Tensor, chosen: Tensor) -> Tensor:
        """Return the chosen blocks [S, ids of a block], from the ranks that hold it."""
        own = chosen.clamp(0, blocks.shape[1] - 1)
        inside = blocks[torch.arange(len(blocks), device=blocks.device), own]
        return self._reduce(inside.where((own == chosen)[:, None], _EXCLUDED), dist.ReduceOp.MAX)

    @property
    def _is_split(self) -> bool:
        return self.group is not None and self.group.size() > 1

    def _reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        if self._is_split:
            dist.all_reduce(values, operation, group=self.group)
        return values


def _gumbel(completions: Sequence[Continuation], count: int) -> NDArray[np.float32]:
    """Return standard Gumbel noise [S, count] for each completion's next token, by SplitMix64."""
    names = (repr((*one.name, len(one.ids))).encode() for one in completions)
    seeds = b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in names)
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = np.frombuffer(seeds, "<u8")[:, None] + steps
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2.0**52
    return (-np.log(-np.log(uniform))).astype(np.float32)
