"""Recompute an encoder's layers in the backward pass, as Megatron does the decoder's."""

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def run_layer(layer: nn.Module, hidden: Tensor, recompute: bool) -> Tensor:
    """Run a layer of transformers, without an attention mask."""
    if recompute and hidden.requires_grad:
        return checkpoint(layer, hidden, None, use_reentrant=False)
    return layer(hidden, None)
