"""The token embedding, with its vocabulary split over the tensor ranks."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nemo_mm.config.model_spec import Vocabulary
from nemo_mm.engine.fused_gradients import look_up


def new_token_deltas(vocabulary: Vocabulary, width: int) -> nn.Parameter | None:
    """Make what is added to the rows of new tokens in a frozen table. It is stored as `row_changes`."""
    count = len(vocabulary.trained_ids)
    return nn.Parameter(torch.empty(count, width)) if count else None


class _SplitEmbedding(nn.Module):
    """Megatron's makes a gradient as large as the whole table in every micro-batch."""

    def __init__(self, vocabulary: Vocabulary, config: Any) -> None:
        super().__init__()
        rows = vocabulary.rows_per_rank(config.tensor_model_parallel_size)
        self.weight = nn.Parameter(torch.empty(rows, config.hidden_size))
        self._first = rows * parallel_state.get_tensor_model_parallel_rank()
        self._is_fused = config.gradient_accumulation_fusion

    def forward(self, tokens: Tensor) -> Tensor:
        """Each tensor rank gives the rows that it holds, and zeros for the others."""
        local = tokens - self._first
        rows = local.clamp(0, len(self.weight) - 1)
        hidden = look_up(self.weight, rows, self._is_fused).where((rows == local)[:, None], 0)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(hidden)


class Embedding(nn.Module):
    def __init__(self, vocabulary: Vocabulary, config: Any) -> None:
        super().__init__()
        self.word_embeddings = _SplitEmbedding(vocabulary, config)
        self.row_changes = new_token_deltas(vocabulary, config.hidden_size)
        self.trained_ids: Tensor
        self.register_buffer("trained_ids", torch.tensor(vocabulary.trained_ids), persistent=False)

    @property
    def weight(self) -> Tensor:
        return self.word_embeddings.weight

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.word_embeddings(tokens)  # [tokens, width], whole on every tensor rank
        if self.row_changes is None:
            return hidden
        return hidden + (tokens[:, None] == self.trained_ids).to(hidden.dtype) @ self.row_changes
