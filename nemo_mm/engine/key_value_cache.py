"""What the layers keep while they generate several completions for each of several prompts.

A prompt's keys are stored once, and all its completions attend to them in one product. All
completions have the same length at any time, so their own keys are one dense tensor.

In shapes, N counts the prompts and S the running completions. A prompt has at most P tokens and W
completions, and a completion has t tokens. G counts this rank's key heads, each of which serves R
query heads of the width D.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from nemo_mm.data.sample import Ids

MOST_TOKENS_AHEAD = 4096
"""Room for at most this many tokens of a completion is allocated at once."""
_HIDDEN = -1e30  # unlike minus infinity, it leaves a query that sees no key a finite sum


class KeyValueCache:
    """First the prompts enter it, in any number of passes. Then each pass adds one token each."""

    def __init__(
        self, lengths: Sequence[int], counts: Sequence[int], most_tokens: int, device: torch.device
    ) -> None:
        self.entering: range | None = None
        """The prompts of the present pass. None in a pass of one token for each completion."""
        self.states: dict[int, tuple[Tensor, Tensor]] = {}
        """For each delta net: the convolution's last inputs and the state, both [S, ...]."""
        self._lengths = np.array(lengths, np.int64)
        self._prompt_of = np.repeat(np.arange(len(lengths)), counts)
        self._room, self._device, self._tokens = min(most_tokens, MOST_TOKENS_AHEAD), device, 0
        self._shared: dict[int, Tensor] = {}  # keys and values [2, N, G, P, D]
        self._own: dict[int, Tensor] = {}  # keys and values [2, S, G, room, D]
        self._grid = _Grid(self._prompt_of, device)
        self._masks: dict[int | None, Tensor | None] = {}

    def __len__(self) -> int:
        """Count the running completions."""
        return len(self._prompt_of)

    def store_prompts(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Keep the entering prompts' keys and values [tokens, G, D]."""
        assert self.entering is not None
        if layer not in self._shared:
            shape = (2, len(self._lengths), key.shape[1], int(self._lengths.max()), key.shape[2])
            # Most CPUs multiply 16-bit numbers very slowly.
            self._shared[layer] = key.new_zeros(shape, dtype=torch.float32 if key.is_cpu else None)
        both, start = torch.stack([key, value]).transpose(1, 2), 0
        for prompt in self.entering:
            length = int(self._lengths[prompt])
            self._shared[layer][:, prompt, :, :length] = both.narrow(2, start, length)
            start += length

    def fork_states(self, layer: int, prompts: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Give each completion a copy of a delta net's state after its entering prompt."""
        assert self.entering is not None
        if layer not in self.states:
            tail, state = (part.new_empty(len(self), *part.shape) for part in prompts[0])
            self.states[layer] = tail, state
        for prompt, parts in zip(self.entering, prompts, strict=False):  # padding comes last
            rows = slice(*self._prompt_of.searchsorted([prompt, prompt + 1]).tolist())
            for stored, part in zip(self.states[layer], parts, strict=True):
                stored[rows] = part

    def advance(self, is_running: Sequence[bool]) -> Ids:
        """Drop the completions that have ended, and prepare a pass of one token for the others.

        Return the row that each of those had so far.
        """
        rows = _without_gaps(np.array(is_running, bool))
        if len(rows) < len(self):
            self._keep(rows)
        self.entering, self._tokens, self._masks = None, self._tokens + 1, {}
        if self._tokens > self._room:
            self._own = {at: F.pad(own, (0, 0, 0, self._room)) for at, own in self._own.items()}
            self._room *= 2
        return rows

    def _keep(self, rows: Ids) -> None:
        prompts = _without_gaps(np.isin(np.arange(len(self._lengths)), self._prompt_of[rows]))
        written = (own[:, :, :, : self._tokens].transpose(0, 1) for own in self._own.values())
        _move([*written, *(part for parts in self.states.values() for part in parts)], rows)
        _move([shared.transpose(0, 1) for shared in self._shared.values()], prompts)
        new_place = np.zeros_like(self._lengths)
        new_place[prompts] = np.arange(len(prompts))
        self._lengths, self._prompt_of = self._lengths[prompts], new_place[self._prompt_of[rows]]
        self._grid = _Grid(self._prompt_of, self._device)
        count, longest = len(prompts), int(self._lengths.max())
        self._shared = {at: both[:, :count, :, :longest] for at, both in self._shared.items()}
        self._own = {at: both[:, : len(rows)] for at, both in self._own.items()}

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Add each completion's token, and return its attention.

        That and the queries are [tokens, G, R, D], and the keys and values [tokens, G, 1, D]. Any
        tokens after those of the S completions are padding.
        """
        count, (tokens, groups, _, width) = len(self), query.shape
        if not count:
            return torch.zeros_like(query)
        if tokens > count:
            output = self.attend(layer, query[:count], key[:count], value[:count], scale, window)
            return F.pad(output, (0, 0, 0, 0, 0, 0, 0, tokens - count))
        shared = self._shared[layer]
        if layer not in self._own:
            self._own[layer] = shared.new_empty(2, count, groups, self._room, width)
        seen = min(self._tokens, window or self._tokens)
        own = self._own[layer].narrow(3, self._tokens - seen, seen)
        own.narrow(3, seen - 1, 1).copy_(torch.stack([key, value]))
        queries = query.to(own.dtype)
        keys, values = own.unbind()
        of_own, own_sums = _attention(queries, keys, values, None, scale)
        keys, values = shared.unbind()
        on_grid = _attention(self._grid.spread(queries), keys, values, self._mask(window), scale)
        of_prompt, prompt_sums = map(self._grid.collect, on_grid)
        # Each part counts by its share of the sum of exponentials.
        share = (prompt_sums - own_sums).sigmoid_().to(own.dtype)
        return of_own.lerp_(of_prompt, share).to(query.dtype)

    def _mask(self, window: int | None) -> Tensor | None:
        """Return what hides the prompts' padding and what the window has left [N, 1, 1, P]."""
        if window not in self._masks:
            places, ends = np.arange(self._lengths.max()), self._lengths[:, None]
            is_seen = (places < ends) & (places >= (ends + self._tokens - window if window else 0))
            mask = torch.from_numpy(np.where(is_seen, 0, _HIDDEN).astype(np.float32))
            self._masks[window] = None if is_seen.all() else mask[:, None, None].to(self._device)
        return self._masks[window]


class _Grid:
    """Arranges the completions' rows by their prompts. Places without a completion hold any row."""

    def __init__(self, prompt_of: Ids, device: torch.device) -> None:
        counts, order = np.bincount(prompt_of), prompt_of.argsort(kind="stable")
        is_taken = np.arange(counts.max(initial=0)) < counts[:, None]
        self._shape, self._indices = is_taken.shape, None
        if not (is_taken.all() and (order == np.arange(len(order))).all()):
            rows, places = np.zeros(is_taken.size, np.int64), np.empty_like(order)
            rows[is_taken.ravel()], places[order] = order, np.flatnonzero(is_taken)
            self._indices = [torch.from_numpy(array).to(device) for array in (rows, places)]

    def spread(self, values: Tensor) -> Tensor:
        """Turn [S, G, R, width] into [N, G, W x R, width]."""
        if self._indices:
            values = values.index_select(0, self._indices[0])
        return values.view(*self._shape, *values.shape[1:]).transpose(1, 2).flatten(2, 3)

    def collect(self, values: Tensor) -> Tensor:
        """Undo `spread`."""
        values = torch.unflatten(values, 2, (self._shape[1], -1)).transpose(1, 2).flatten(0, 1)
        return values.index_select(0, self._indices[1]) if self._indices else values


def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the attention [..., queries, D], and the scores' log-sum-exp [..., queries, 1]."""
    if not query.is_cpu:
        return attention_by_products(query, key, value, mask, scale)
    # This is the kernel behind SDPA, which keeps the sums to itself.
    output, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
        query, key, value, attn_mask=mask, scale=scale
    )
    return output, sums[..., None]


def attention_by_products(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """Do as `_attention` on any device. With so few queries, the scores take little memory."""
    scores = ((query * scale) @ key.mT).float()
    if mask is not None:
        scores += mask
    weights = scores.softmax(-1)
    sums = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return weights.to(value.dtype) @ value, sums


def _without_gaps(is_kept: NDArray[np.bool_]) -> Ids:
    """Order the kept rows so that few move: the last ones fill the gaps among the first."""
    rows = np.arange(np.count_nonzero(is_kept))
    rows[~is_kept[: len(rows)]] = len(rows) + np.flatnonzero(is_kept[len(rows) :])
    return rows


def _move(tensors: Sequence[Tensor], rows: Ids) -> None:
    for gap in np.flatnonzero(rows != np.arange(len(rows))).tolist():
        for tensor in tensors:
            tensor[gap] = tensor[int(rows[gap])]
