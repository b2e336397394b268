"""The gated delta rule over the segments of a packed sequence, each with a state of its own.

Per token, the state S [key width, value width] decays by exp(g), and then moves what it returns
for the key k towards the value v: S += beta k (v - S'k)'. The output is S'q.
In shapes, T counts tokens, H value heads, N chunks and C a chunk's tokens; K and V are widths.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 64
_EPSILON = 1e-6


class DeltaInputs(NamedTuple):
    query: Tensor  # [T, H, K], not yet normalised
    key: Tensor  # [T, H, K], not yet normalised
    value: Tensor  # [T, H, V]
    log_decay: Tensor  # [T, H], g
    beta: Tensor  # [T, H]


def plain_delta_rule(inputs: DeltaInputs, lengths: list[int]) -> tuple[Tensor, list[Tensor]]:
    """Return the outputs [T, H, V], and each segment's last state [H, K, V].

    It computes in float32.
    """
    size = min(_CHUNK, max(lengths))
    query, key, value, log_decay, beta = (_in_chunks(x, lengths, size) for x in inputs)
    query, key = _unit(query) * query.shape[-1] ** -0.5, _unit(key)
    since_start = log_decay.cumsum(2).exp()  # [N, H, C, 1]
    # The decay from a column's token to a row's [N, H, C, C]. Each is summed by itself: with a fast
    # decay, a difference of two running sums would lose most digits of the decay's gradient.
    between = log_decay.expand(-1, -1, -1, size).tril(-1).cumsum(2).exp().tril()
    # What a token writes depends on what the chunk's earlier tokens wrote, and linearly on the
    # state before the chunk. One triangular system gives both parts, for all chunks at once.
    from_values, from_state = torch.linalg.solve_triangular(
        beta * (key @ key.mT) * between,
        beta * torch.cat([value, key * since_start], -1),
        upper=False,
        unitriangular=True,
    ).split([value.shape[-1], key.shape[-1]], -1)
    keys_at_end = key.mT * between[:, :, -1:]
    chunks = zip(from_values, from_state, keys_at_end, since_start[:, :, -1:], strict=True)
    zero = key.new_zeros(key.shape[1], key.shape[-1], value.shape[-1])
    before, written, last_states = [], [], []
    for length in lengths:
        state = zero
        for _ in range(0, length, size):
            own, erased, keys, decay = next(chunks)
            before.append(state)
            written.append(own - erased @ state)
            state = decay * state + keys @ written[-1]
        last_states.append(state)
    output = (query * since_start) @ torch.stack(before)
    output = output + (query @ key.mT * between) @ torch.stack(written)
    padded = output.transpose(1, 2).flatten(0, 1).split([n + -n % size for n in lengths])
    real = torch.cat([part[:length] for part, length in zip(padded, lengths, strict=True)])
    return real.to(inputs.value.dtype), last_states


def delta_step(inputs: DeltaInputs, states: Tensor) -> Tensor:
    """Return the outputs [T, H, V] of one token in each of T sequences, whose states move on."""
    query, key, value, log_decay, beta = (x.float() for x in inputs)
    query, key = _unit(query) * query.shape[-1] ** -0.5, _unit(key)
    states.mul_(log_decay.exp()[..., None, None])
    written = beta[..., None, None] * (value[:, :, None] - key[:, :, None] @ states)
    states.addcmul_(key[..., None], written)
    return (query[:, :, None] @ states)[:, :, 0]


def _in_chunks(values: Tensor, lengths: list[int], size: int) -> Tensor:
    """Give each segment whole chunks [N, H, C, width]. The zeros that fill them change no state."""
    parts = torch.atleast_3d(values.float()).split(lengths)
    padded = torch.cat([F.pad(part, (0, 0, 0, 0, 0, -len(part) % size)) for part in parts])
    return padded.unflatten(0, (-1, size)).transpose(1, 2)


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + _EPSILON).rsqrt()


def fused_delta_rule(inputs: DeltaInputs, cu_seqlens: Tensor) -> Tensor:
    """Return the outputs [T, H, V] from the GPU kernel of flash-linear-attention."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    query, key, value, log_decay, beta = (tensor[None] for tensor in inputs)
    output, _ = chunk_gated_delta_rule(
        *(query, key, value),
        g=log_decay,
        beta=beta,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=cu_seqlens,
    )
    return output[0]
