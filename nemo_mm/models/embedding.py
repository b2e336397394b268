"""The token embedding, with its vocabulary split over the tensor ranks."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nemo_mm.config.model_spec import Vocabulary
from nemo_mm.engine.fused_gradients import look_up


def new_token_deltas(vocabulary: Vocabulary, width: int) -> nn.Parameter | None:
    """Make the trainable deltas for new tokens' vocab rows in a frozen embedding.

    They are stored as `row_changes`.
    """
    count = len(vocabulary.trained_ids)
    return nn.Parameter(torch.empty(count, width)) if count else None


class _SplitEmbedding(nn.Module):
    """This replaces Megatron's, which makes a gradient of the whole table in every micro-batch."""

    def __init__(self, vocabulary: Vocabulary, config: Any) -> None:
        super().__init__()
        rows = vocabulary.rows_per_rank(config.tensor_model_parallel_size)
        self.weight = nn.Parameter(torch.empty(rows, config.hidden_size))
        self._first = rows * parallel_state.get_tensor_model_parallel_rank()
        self._is_fused = config.gradient_accumulation_fusion

    def forward(self, tokens: Tensor) -> Tensor:
        """Embed the tokens whose vocab rows this rank holds, others as zeros, and all-reduce."""
        local = tokens - self._first
        vocab_rows = local.clamp(0, len(self.weight) - 1)
        hidden = look_up(self.weight, vocab_rows, self._is_fused).where(
            (vocab_rows == local)[:, None], 0
        )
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
