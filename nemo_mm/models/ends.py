"""The two ends of the language model: the embedding and the output layer."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nemo_mm.config.vocabulary import Vocabulary
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.fused_gradients import look_up
from nemo_mm.engine.head import VocabularyShard, target_log_probs


def _row_changes(vocabulary: Vocabulary, width: int) -> nn.Parameter | None:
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
        self.row_changes = _row_changes(vocabulary, config.hidden_size)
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


class OutputLayer(nn.Module):
    def __init__(
        self, vocabulary: Vocabulary, config: Any, device: torch.device, tied_to: Embedding | None
    ):
        super().__init__()
        group = parallel_state.get_tensor_model_parallel_group()
        rows = vocabulary.rows_per_rank(group.size())
        first = rows * group.rank()
        self._size = vocabulary.size
        if tied_to is None:
            self.weight: Tensor = nn.Parameter(torch.empty(rows, config.hidden_size, device=device))
            self.row_changes = _row_changes(vocabulary, config.hidden_size)
        else:
            self.weight, self.row_changes = tied_to.weight, tied_to.row_changes
        ids = torch.tensor(vocabulary.trained_ids, dtype=torch.long)
        is_here = (ids >= first) & (ids < first + rows)
        self._own_changes = is_here.nonzero()[:, 0].to(device)
        self.shard = VocabularyShard(
            first=first,
            real_rows=max(vocabulary.size - first, 0),
            size=vocabulary.size,
            group=group,
            extra_columns=(ids[is_here] - first).to(device),
            fuses_gradient=config.gradient_accumulation_fusion,
        )

    def forward(self, hidden: Tensor, batch: DeviceBatch) -> Tensor:
        """[targets, width] to what the batch wants: see `target_log_probs`."""
        extra = None
        if self.row_changes is not None:  # each rank makes the gradient of the rows that it holds
            changes = tensor_parallel.copy_to_tensor_model_parallel_region(self.row_changes)
            extra = hidden @ changes[self._own_changes].T
        if batch.wants == "logits":
            logits = self.shard.logits(hidden, self.weight, extra).float()
            return tensor_parallel.gather_from_tensor_model_parallel_region(logits)[:, : self._size]
        targets = batch.put(batch.host.targets)
        with_statistics = batch.wants == "statistics"
        return target_log_probs(hidden, self.weight, targets, self.shard, extra, with_statistics)
