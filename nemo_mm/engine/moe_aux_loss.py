"""The load-balancing loss of a layer with experts, over the real tokens of a micro-batch."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from nemo_mm.engine.context_parallel import sum_over_context
from nemo_mm.engine.device_batch import DeviceBatch


class MoEAuxLoss:
    """This hooks the auxiliary loss into one layer's router.

    Megatron's own would weigh it by all tokens, while we divide by trained tokens or pairs.
    """

    def __init__(self, layer: Any, coefficient: float) -> None:
        self._number, self._coefficient = layer.layer_number, coefficient
        self._batch: DeviceBatch | None = None
        layer.register_forward_pre_hook(self._note_batch, with_kwargs=True)
        layer.mlp.router.register_forward_hook(self._attach_loss)

    def _note_batch(self, layer: Any, arguments: Any, named: dict[str, Any]) -> None:
        self._batch = named["packed_seq_params"].batch

    def _attach_loss(self, router: Any, inputs: tuple[Tensor, ...], routing: Any) -> Any:
        batch, self._batch = self._batch, None
        assert batch is not None
        weights, chosen = routing  # each [tokens, experts]
        hidden = inputs[0][:, 0]
        own_real_tokens = len(batch.host.tokens) - batch.host.padding
        num_real_tokens = batch.part.real_tokens if batch.part else own_real_tokens
        is_scattered = router.config.sequence_parallel
        first = len(hidden) * parallel_state.get_tensor_model_parallel_rank() if is_scattered else 0
        unpadded = slice(max(own_real_tokens - first, 0))  # the padding comes last
        probs = F.linear(hidden[unpadded].float(), router.weight.float()).softmax(1)
        sums = torch.stack([chosen[unpadded].sum(0).float(), probs.sum(0)])
        if is_scattered:
            sums = tensor_parallel.reduce_from_tensor_model_parallel_region(sums)
        if batch.part:
            sums = sum_over_context(sums)
        loss = (
            len(router.weight)
            / router.topk
            * (sums[0] * sums[1]).sum()
            / max(num_real_tokens, 1) ** 2
        )
        batch.aux_losses[self._number] = loss.detach()
        return MoEAuxLossAutoScaler.apply(
            weights, self._coefficient * batch.num_loss_items * loss
        ), chosen
