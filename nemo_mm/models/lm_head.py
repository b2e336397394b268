"""The output layer, with its vocabulary split over the tensor ranks."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from nemo_mm.config.model_spec import Vocabulary
from nemo_mm.engine.device_batch import DeviceBatch
from nemo_mm.engine.distill_head import target_divergences
from nemo_mm.engine.head import VocabularyShard, all_logits, target_log_probs
from nemo_mm.engine.head_output import STATISTICS
from nemo_mm.models.embedding import Embedding, new_token_deltas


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
            self.row_changes = new_token_deltas(vocabulary, config.hidden_size)
        else:
            self.weight, self.row_changes = tied_to.weight, tied_to.row_changes
        ids = torch.tensor(vocabulary.trained_ids, dtype=torch.long)
        is_here = (ids >= first) & (ids < first + rows)
        self._local_delta_indices = is_here.nonzero()[:, 0].to(device)
        self.shard = VocabularyShard(
            first=first,
            real_rows=max(vocabulary.size - first, 0),
            size=vocabulary.size,
            group=group,
            extra_columns=(ids[is_here] - first).to(device),
            fuses_gradient=config.gradient_accumulation_fusion,
        )

    def forward(self, hidden: Tensor, targets: Tensor, batch: DeviceBatch) -> dict[str, Tensor]:
        """Compute the `HeadOutput` fields that the batch asks for, from [targets, hidden size]."""
        outputs, teacher, shard = batch.outputs, batch.teacher, self.shard
        if batch.temperature != 1:  # the logits are linear in the hidden states, and far larger
            hidden = hidden / batch.temperature
        if batch.vocabulary:
            real_rows = max(batch.vocabulary - shard.first, 0)
            shard = replace(shard, real_rows=real_rows, size=batch.vocabulary)
        extra = None
        if self.row_changes is not None:  # each rank makes the gradient of its own vocab rows
            deltas = tensor_parallel.copy_to_tensor_model_parallel_region(self.row_changes)
            extra = hidden @ deltas[self._local_delta_indices].T
        if "own_logits" in outputs:  # for generation: this rank's columns, without a gradient
            return {"own_logits": self.shard.logits(hidden, self.weight, extra)}
        fields = {}
        if teacher:
            compared = target_divergences(hidden, self.weight, teacher, self.shard, extra)
            fields["divergences"], fields["entropies"] = compared
        if "logits" in outputs:
            logits = all_logits(hidden, self.weight, self.shard, extra).float()
            whole = tensor_parallel.gather_from_tensor_model_parallel_region(logits)
            fields["logits"] = whole[:, : self._size]
        if outputs - {"logits"}:
            statistics = bool(outputs & STATISTICS)
            scored = target_log_probs(hidden, self.weight, targets, shard, extra, statistics)
            names = ("log_probs", "mean_logits", "log_sum_squared_probs")
            fields |= dict(zip(names, scored, strict=True)) if statistics else {"log_probs": scored}
        return fields
